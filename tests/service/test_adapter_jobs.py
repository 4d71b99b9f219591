"""An adapter that names a folder as its base, through the service and the real pipeline."""

import pytest

from tests.checkpoints import edit_json
from tests.service.processes import serving
from tests.workers.exporters.checkpoint.test_adapters import lora, tune

pytestmark = pytest.mark.wide


def test_a_base_is_held_to_the_roots_and_its_result_is_reused(tmp_path):
    root = tmp_path / "models"
    adapter, _ = tune(root, lora())
    with serving(tmp_path, ONNXKILN_MODEL_ROOTS=root) as service:

        def job(model_id):
            return service.ended(service.submit(str(model_id), benchmark=False))

        first = job(adapter)
        source = service.http.get(first["links"]["report"]).json()["source"]
        assert (source["adapter"], source["base"]["model_id"]) == ("LORA", "base")
        assert job(adapter)["reused_from"] == first["id"]

        files = {path.name: path.read_bytes() for path in adapter.iterdir()}
        files |= {"model.onnx": b"any", "config.json": b"{}"}  # which an upload must have
        sent = service.http.post("/models", files=[("files", one) for one in files.items()])
        assert job(sent.json()["id"])["error"]["code"] == "path_not_allowed"

        outside = (root / "base").rename(tmp_path / "base")
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(outside))
        assert job(adapter)["error"]["code"] == "path_not_allowed"
