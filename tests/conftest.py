import workers  # noqa: F401  (switches telemetry off before any test imports onnxruntime)
