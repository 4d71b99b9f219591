"""Short ways to change a saved checkpoint and to send it through the pipeline."""

import json
import tempfile
from pathlib import Path

import pytest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint.hub import open_repository
from onnxkiln_workers.exporters.optimum.resolve import resolve
from onnxkiln_workers.pipeline import run


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def resolved(model, tmp_path, emit=lambda event: None, **request):
    folder = Path(tempfile.mkdtemp(dir=tmp_path), "checkpoint")
    asked = OptimizeRequest(model_id=str(model), **request)
    return resolve(asked, open_repository(asked, emit), folder)


def refusal(model, tmp_path, **request):
    with pytest.raises(KilnError) as caught:
        resolved(model, tmp_path, **request).load()
    return caught.value


def optimized(model, tmp_path, **request):
    """The artifact and its report, from every stage but the benchmark, unless it is asked for."""
    output = tmp_path / "artifact"
    asked = OptimizeRequest(model_id=str(model), **{"benchmark": False} | request)
    report = run.run_pipeline(asked, output, tmp_path / "scratch", lambda event: None)
    return output, report
