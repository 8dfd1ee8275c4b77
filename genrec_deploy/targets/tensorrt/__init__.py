"""The TensorRT and TensorRT-RTX targets."""
