import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxkiln.dashboard.pages.graph import weightless_graph


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_only_the_large_values_leave_the_graph(tmp_path, compression):
    def tensor(name, size):
        return numpy_helper.from_array(np.arange(size, dtype=np.float32), name)

    constant = helper.make_node("Constant", [], ["c"], value=tensor("c", 5000))
    branch = helper.make_graph([constant], "branch", [], [], [tensor("inner", 5000)])
    nodes = [
        helper.make_node("If", ["x"], ["y"], then_branch=branch),
        helper.make_node("Elu", ["y"], ["z"], alpha=0.5),
    ]
    tensors = [tensor("small", 4), tensor("large", 5000), tensor("outside", 4)]
    model = helper.make_model(helper.make_graph(nodes, "graph", [], [], tensors))
    _, large, outside = model.graph.initializer
    onnx.external_data_helper.set_external_data(outside, "model.onnx_data")
    outside.ClearField("raw_data")
    with zipfile.ZipFile(tmp_path / "artifact.zip", "w", compression) as packed:
        packed.writestr("config.json", "{}")
        with packed.open("model.onnx", "w", force_zip64=True) as entry:
            entry.write(model.SerializeToString())

    inner = model.graph.node[0].attribute[0].g
    for heavy in (large, inner.initializer[0], inner.node[0].attribute[0].t):
        heavy.ClearField("raw_data")
    outside.ClearField("external_data")
    outside.ClearField("data_location")
    with (tmp_path / "artifact.zip").open("rb") as archive:
        assert onnx.load_from_string(weightless_graph(archive, "model.onnx")) == model
