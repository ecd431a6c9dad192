"""Accuracy metrics, intervals, and the appearance of imagery."""
