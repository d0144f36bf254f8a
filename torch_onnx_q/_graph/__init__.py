"""Tools for reading and editing FX and ONNX graphs."""
