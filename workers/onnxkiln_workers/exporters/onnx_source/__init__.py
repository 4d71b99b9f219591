"""The producer for a model that is ONNX already."""
