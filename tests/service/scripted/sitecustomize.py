"""With this folder on PYTHONPATH, the real child process runs `scripted_pipeline`."""

import sys

if {"onnxkiln_workers.pipeline", "onnxkiln_workers.pipeline.abilities"} & set(sys.orig_argv):
    import scripted_pipeline

    for name in ("run", "rewrite", "runtime.sessions"):
        sys.modules[f"onnxkiln_workers.pipeline.{name}"] = scripted_pipeline
