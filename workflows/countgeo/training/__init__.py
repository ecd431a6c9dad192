"""`train`: labelled ground to a model file."""
