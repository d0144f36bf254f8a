"""These modules read and edit FX and ONNX graphs."""
