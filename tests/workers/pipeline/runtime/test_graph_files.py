import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from onnxkiln_workers.pipeline.runtime import graph_files


@pytest.mark.parametrize(
    ("limit", "files"), [(10**6, ["b.onnx"]), (100, ["b.onnx", "b.onnx_data"])]
)
def test_a_saved_graph_needs_nothing_from_where_it_came(tmp_path, monkeypatch, limit, files):
    monkeypatch.setattr(graph_files, "MAX_INLINE_BYTES", limit)
    ramp = np.arange(1000, dtype=np.float32)
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(2 * ramp)),
        helper.make_node("Add", ["w", "c"], ["y"], doc_string="/home/someone/model.py(12)"),
    ]
    helper.set_metadata_props(nodes[1], {"pkg.torch.onnx.stack_trace": "/home/someone/model.py"})
    result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1000])
    graph = helper.make_graph(nodes, "g", [], [result], [numpy_helper.from_array(ramp, "w")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    source, data = tmp_path / "a.onnx", tmp_path / "a.data"
    onnx.save(model, source, save_as_external_data=True, location=data.name, convert_attribute=True)

    graph_files.save_graph(graph_files.load_graph(source), tmp_path / "b.onnx")
    source.unlink()
    data.unlink()

    written = sorted(tmp_path.iterdir())
    assert written == [tmp_path / name for name in files]
    assert b"someone" not in written[0].read_bytes()
    np.testing.assert_array_equal(
        onnxruntime.InferenceSession(written[0]).run(None, {})[0], 3 * ramp
    )
