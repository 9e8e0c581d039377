"""ONNX and PyTorch models as JAX functions with named weights. One interpreter of ONNX serves them all."""
