"""With this folder on PYTHONPATH, the real child process runs `scripted_pipeline`."""

import sys

if "workers.pipeline" in sys.orig_argv:
    import scripted_pipeline

    sys.modules["workers.pipeline.run"] = sys.modules["workers.pipeline.rewrite"] = (
        scripted_pipeline
    )
