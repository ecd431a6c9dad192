"""Tensors only: trunks, the GSP and PET heads, their losses, the model file and fast inference."""
