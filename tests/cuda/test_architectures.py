"""Real exports, lowered for CUDA in fp32 and fp16: against its rules, and run on the CPU."""

import shutil
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.exporters.inputs.cases import Sampler, parity_cases
from onnxkiln_workers.exporters.inputs.layout import input_names
from onnxkiln_workers.passes.half.convert import to_half
from onnxkiln_workers.passes.options import PassOptions
from onnxkiln_workers.passes.quantize.encoding import Format, encode
from onnxkiln_workers.passes.quantize.rewrite import quantize
from onnxkiln_workers.passes.quantize.weights import find_weights
from onnxkiln_workers.passes.run import count_operators, run_passes
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.targets import CPU, CUDA
from tests.bundles import Bundled
from tests.cuda.rules import broken_rules, flash_paths

QUICK = ["bert", "llama", "flan-t5"]
WIDE = [
    "deberta-v2",
    "modernbert",
    "gpt2",
    "bloom",
    "gemma2",
    "bart",
    "swin",
    "whisper",
    "wav2vec2",
]
# The paths to Flash attention, and the conditions that the host waits for: layers share theirs.
FLASH = {
    "bert": ({"key lengths": 2}, 1),
    "llama": ({"causal": 2}, 1),
    "gpt2": ({"causal": 2}, 1),
    "gemma2": ({"causal": 2}, 2),
    "bart": ({"key lengths": 4, "no mask": 2}, 4),
    "bloom": ({}, 0),
}
# Of an output's largest magnitude. fp16 rounds by 5e-4 at each of some dozens of steps.
HALF_BOUND = 2e-2


def assert_close_at_real_tokens(source, graphs, full, half):
    models = [GraphRunner(folder, graphs, CPU) for folder in (full, half)]
    for case in parity_cases(Sampler(source, input_names(graphs)))[:3]:
        for expected, found in zip(*(model.run(case) for model in models), strict=True):
            name = next(iter(expected.outputs))
            want, got = expected.outputs[name], found.outputs[name]
            mask = expected.feed.get("attention_mask")
            if mask is not None and "input_ids" in expected.feed and want.ndim == 3:
                real = mask[:, -want.shape[1] :] == 1
                want, got = want[real], got[real]
            assert np.abs(got - want).max() <= HALF_BOUND * max(1, np.abs(want).max()), case.name


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.wide) for n in WIDE)])
def test_every_node_keeps_to_the_rules_in_fp32_and_in_fp16(plain_export, tmp_path, name):
    source, plain = plain_export(name)
    full, half = tmp_path / "full", shutil.copytree(plain, tmp_path / "half")
    verifier = Bundled(source, plain)
    graphs = verifier.optimize(full, target=CUDA)
    assert all(block.fused for graph in graphs for block in graph.attention)
    assert (parity := verifier.verify(full)).passed, parity.failure

    forms, guards = [], set()
    for path in full.glob("*.onnx"):
        model = ir.load(path)
        assert broken_rules(model) == []
        ends = [*model.graph.inputs, *model.graph.outputs]
        types = {
            value.name: ir.DataType.FLOAT16
            if value.name.startswith(("past", "present"))
            else value.dtype
            for value in ends
        }
        to_half(model, target=CUDA)
        assert broken_rules(model) == []
        forms += flash_paths(model)
        guards |= {node.inputs[0] for node in model.graph.all_nodes() if node.op_type == "If"}
        assert {v.name: v.dtype for v in (*model.graph.inputs, *model.graph.outputs)} == types
        ir.save(model, half / path.name)
        weights = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
        assert {w.dtype for w in weights if w.size >= 64 * 64 and len(w.shape) == 2} == {
            ir.DataType.FLOAT16
        }

    if name in FLASH:
        assert (Counter(forms), len(guards)) == FLASH[name]
    assert (parity := verifier.verify_runs(half)).passed, parity.failure
    assert_close_at_real_tokens(source, verifier.graphs, full, half)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_quantized_nodes_keep_to_the_rules(plain_export, name, bits):
    model = ir.load(plain_export(name)[1] / "model.onnx")
    run_passes(model, PASS_NAMES, PassOptions(CUDA), "model.onnx")
    weights = [weight for weight in find_weights(model, CUDA) if weight.obstacle is None]
    in_blocks = Format(bits, in_blocks=True)
    quantize(model, {each: encode(each, in_blocks, None, None) for each in weights})
    assert "MatMulNBits" in count_operators(model)
    assert name == "bert" or "GatherBlockQuantized" in count_operators(model)
    assert broken_rules(model) == []
