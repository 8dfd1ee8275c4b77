"""Triton kernels, which AOTInductor and the TensorRT plugins launch on a GPU."""
