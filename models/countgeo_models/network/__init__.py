"""The network: trunks, and the GSP and PET heads."""
