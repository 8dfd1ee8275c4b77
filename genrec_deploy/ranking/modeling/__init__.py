"""Trainable PyTorch modules, which are also the reference for `verify`."""
