"""Augmentation, the loss and the optimisers."""
