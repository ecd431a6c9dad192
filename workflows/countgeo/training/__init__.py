"""A run of `train`: from labelled areas to a calibrated model."""
