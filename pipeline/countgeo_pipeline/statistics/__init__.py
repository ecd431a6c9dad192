"""Accuracy metrics, intervals and flags."""
