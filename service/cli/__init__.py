"""The `onnxkiln` command."""
