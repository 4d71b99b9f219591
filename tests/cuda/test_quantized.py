"""What the job itself builds for CUDA in int8 and int4, calibrated on the CPU."""

from dataclasses import replace

import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.run import count_operators
from onnxkiln_workers.samples import from_request
from onnxkiln_workers.targets import CUDA, TARGETS
from tests.bundles import Bundled
from tests.cuda.rules import broken_rules
from tests.quantizers import quantizer_of


@pytest.mark.parametrize("name", ["bert", "llama", pytest.param("bart", marks=pytest.mark.wide)])
def test_calibrated_graphs_keep_to_the_rules(plain_export, tmp_path, monkeypatch, name):
    monkeypatch.setitem(TARGETS, "cuda", replace(CUDA, provider="cpu", isolates_sessions=False))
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
            assert broken_rules(model) == []
