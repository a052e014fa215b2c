"""Export PyTorch models to ONNX with our operators."""
