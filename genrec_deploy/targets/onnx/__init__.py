"""The ONNX Runtime target, and the ONNX writer that TensorRT also uses."""
