"""Loading and running a model in ONNX Runtime, for every step that needs one."""
