"""Graph rewrites on onnx-ir."""
