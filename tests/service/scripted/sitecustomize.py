"""With this folder on PYTHONPATH, the real child process runs `scripted_pipeline`."""

import sys

if {"onnxkiln_workers.pipeline", "onnxkiln_workers.exporters.abilities"} & set(sys.orig_argv):
    import scripted_pipeline

    for name in ("pipeline.run", "pipeline.runtime.sessions", "exporters.pytorch.model"):
        sys.modules[f"onnxkiln_workers.{name}"] = scripted_pipeline
