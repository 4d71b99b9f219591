"""An ONNX file of the user's own, through the service and the real pipeline."""

import io
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.service.processes import serving

pytestmark = pytest.mark.wide

WEIGHT = np.random.default_rng(0).standard_normal((64, 64), np.float32)
GRAPH = """<ir_version: 8, opset_import: ["" : 17]>
net (float[batch, 64] x) => (float[batch, 64] y) { y = MatMul(x, weight) }"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def service(tmp_path_factory, root):
    with serving(tmp_path_factory.mktemp("service"), ONNXKILN_MODEL_ROOTS=root) as service:
        yield service


def graph(location):
    model = onnx.parser.parse_model(GRAPH)
    weight = model.graph.initializer.add(name="weight", dims=WEIGHT.shape)
    weight.data_type, weight.data_location = weight.FLOAT, weight.EXTERNAL
    weight.external_data.add(key="location", value=location)
    return model.SerializeToString()


def upload(service, files):
    return service.http.post("/models", files=[("files", one) for one in files.items()]).json()[
        "id"
    ]


def assert_computes(service, job, weight, folder):
    assert (job["status"], job["error"]) == ("succeeded", None)
    zipfile.ZipFile(io.BytesIO(service.http.get(job["links"]["artifact"]).content)).extractall(
        folder
    )
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    np.testing.assert_array_equal(session.run(None, {"x": np.eye(64, dtype=np.float32)})[0], weight)


def test_an_uploaded_graph_ends_in_a_checked_and_timed_artifact(service, tmp_path):
    model_id = upload(service, {"net.onnx": graph("data/w"), "data/w": WEIGHT.tobytes()})
    job = service.ended(service.submit(model_id))
    assert_computes(service, job, WEIGHT, tmp_path)
    report = service.http.get(job["links"]["report"]).json()
    assert (report["source"]["model_id"], report["source"]["format"]) == ("net.onnx", "onnx")
    assert report["parity"]["passed"] and report["benchmark"]["workloads"]


@pytest.mark.parametrize("absolute", [False, True])
def test_an_uploaded_graph_reads_no_file_outside_its_upload(service, absolute):
    (outside := service.home / "weights").write_bytes(WEIGHT.tobytes())
    location = str(outside) if absolute else "../../../../weights"
    job = service.ended(service.submit(upload(service, {"net.onnx": graph(location)})))
    assert job["error"]["code"] == "bad_external_data"
    assert "onnxkiln-job-" not in job["error"]["message"]


def test_a_graph_on_the_server_is_built_again_when_its_data_changes(service, root, tmp_path):
    (root / "net.onnx").write_bytes(graph("w"))
    for number, weight in enumerate((WEIGHT, -WEIGHT)):
        (root / "w").write_bytes(weight.tobytes())
        fields = {"benchmark": False, "gates": {"max_size_bytes": 10**6}}
        job = service.ended(service.submit(str(root / "net.onnx"), **fields))
        assert_computes(service, job, weight, tmp_path / str(number))
        assert (job["verdict"], job["summary"]["speedup"]) == ("passed", None)
        assert service.http.get(f"/ui/jobs/{job['id']}").status_code == 200
    assert service.submit(str(root / "net.onnx"), **fields) != job["id"]
    assert service.http.get("/jobs").json()["jobs"][0]["reused_from"] == job["id"]
