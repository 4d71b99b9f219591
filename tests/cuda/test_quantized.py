"""What the job itself builds for CUDA in int8 and int4, calibrated on the CPU."""

import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.run import count_operators
from onnxkiln_workers.pipeline.runtime import runner as exported_model
from onnxkiln_workers.pipeline.runtime.sessions import open_session
from onnxkiln_workers.samples import from_request
from onnxkiln_workers.targets import CUDA
from tests.bundles import Bundled
from tests.cuda.rules import broken_rules
from tests.quantizers import quantizer_of


@pytest.mark.parametrize("name", ["bert", "llama", pytest.param("bart", marks=pytest.mark.wide)])
def test_calibrated_graphs_keep_to_the_rules(plain_export, tmp_path, monkeypatch, name):
    monkeypatch.setattr(
        exported_model, "open_session", lambda path, _, **how: open_session(path, "cpu", **how)
    )
    source, plain = plain_export(name)
    Bundled(source, plain).optimize(full := tmp_path / "fp32", target=CUDA)
    samples = from_request(["The kiln is hot.", "A blue jug."])
    converter = quantizer_of(source, full, samples, tmp_path, "cuda").converter

    for precision in ("int8", "int4"):
        (folder := tmp_path / precision).mkdir()
        converter.build(precision, dict.fromkeys(converter.sizes, precision), folder)
        for path in folder.glob("*.onnx"):
            model = ir.load(path)
            assert "MatMulNBits" in count_operators(model)
            for node in model.graph.all_nodes():
                if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
                    node.outputs[0].dtype = node.inputs[2].dtype  # that of the scales
            # The others are checked in fp32, where their shapes can be inferred.
            before = {node.name for node in ir.load(full / path.name).graph.all_nodes()}
            older = {node for node in model.graph.all_nodes() if node.name in before}
            assert all(node.op_type != "MatMulNBits" for node in older)
            assert broken_rules(model, but=older) == []
