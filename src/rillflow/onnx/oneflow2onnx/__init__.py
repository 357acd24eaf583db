"""OneFlow's way to ONNX. Under the import aliases, it is `oneflow_onnx.oneflow2onnx`."""
