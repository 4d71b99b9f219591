"""Every architecture of the zoo, with each attention that the installed transformers has for it."""

from pathlib import Path

import pytest
import transformers

from tests.workers.passes.matrix import optimize, row
from tests.zoo import ZOO

QUICK = {"bert", "gpt2", "llama", "gemma2", "bloom", "bart", "t5", "vit", "whisper"}
PAGE = Path(__file__).parents[3] / "docs" / "architectures.md"
MATRIX = [
    pytest.param(name, attention, marks=[] if name in QUICK else [pytest.mark.wide])
    for name, entry in ZOO.items()
    for attention in entry.attentions
]
MASKS = {"encoder": ("right", "left", "holes"), "decoder": ("right", "left", "holes", "cache")}


@pytest.mark.parametrize(("name", "attention"), MATRIX)
def test_every_block_is_fused_and_agrees_with_pytorch(name, attention, tmp_path):
    entry = ZOO[name]
    graphs, parity = optimize(name, attention, tmp_path)

    blocks = [block for graph in graphs for block in graph.attention]
    assert [block.reason for block in blocks] == [None] * entry.blocks
    assert not any("Softmax" in graph.operators_after for graph in graphs)
    assert parity.passed, parity.failure
    checked = " ".join(case.name for case in parity.cases)
    assert all(word in checked for word in MASKS.get(entry.family.rpartition("-")[2], ()))
    if attention == entry.attentions[0] and transformers.__version__.startswith("4.57"):
        assert row(name, graphs) in PAGE.read_text(), "Run `make docs`."
