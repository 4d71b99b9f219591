"""Run JavaScript beside a package from npm."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxkiln_workers.pipeline.consumers.transformers_js import node


def printed(script, version, folder=None, package=node.PACKAGE):
    """The JSON on the last line that it prints."""
    with TemporaryDirectory() as scratch:
        (path := Path(scratch, "script.mjs")).write_text(script, encoding="utf-8")
        done = node.run_script(path, node.installed(version, package), folder or path.parent)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])
