"""Every architecture of the zoo, with each attention that the installed transformers has for it."""

import csv
from pathlib import Path

import pytest
import transformers

from tests.workers.passes.matrix import optimize, row
from tests.zoo import ZOO
from tests.zoo.table import POSITIONS

QUICK = {"bert", "gpt2", "llama", "gemma2", "bloom", "bart", "t5", "vit", "whisper"}
PAGE = Path(__file__).parents[3] / "docs" / "fusion.csv"
MATRIX = [
    pytest.param(name, attention, marks=[] if name in QUICK else [pytest.mark.wide])
    for name, entry in ZOO.items()
    for attention in entry.attentions
]
PADDINGS = ("no padding", "right padding", "left padding", "holes in the mask")
TEXT_CASES = {"one token", "1 x 33", *(f"3 x 77, {padding}" for padding in PADDINGS)}
SPEECH_CASES = {"batch 1", "batch 3", "clips of different lengths", "a long clip"}
CACHED_CALLS = {"prefill", "cached steps", "3 new tokens on the cache"}
UNLIMITED = {"bloom", "t5", "flan-t5"}


def cases_of(entry):
    if entry.family == "vision":
        return {"batch 1", "batch 3", *["an image of 96 x 160"] * (entry.name == "resnet")}
    if entry.name == "whisper":
        return SPEECH_CASES
    if entry.family == "speech":
        return {*SPEECH_CASES, "a short clip", "without attention_mask"}
    return {*TEXT_CASES, f"1 x {1024 if entry.name in UNLIMITED else POSITIONS}"}


@pytest.mark.parametrize(("name", "attention"), MATRIX)
def test_every_block_is_fused_and_agrees_with_pytorch(name, attention, tmp_path):
    entry = ZOO[name]
    graphs, parity = optimize(name, attention, tmp_path)

    blocks = [block for graph in graphs for block in graph.attention]
    assert [block.reason for block in blocks] == [None] * entry.blocks
    assert not any("Softmax" in graph.operators_after for graph in graphs)
    assert parity.passed, parity.failure
    names, _, calls = zip(*(case.name.partition(": ") for case in parity.cases), strict=True)
    assert set(names) >= cases_of(entry)
    if "decoder" in entry.family or name == "whisper":
        assert set(calls) >= CACHED_CALLS
    if attention == entry.attentions[0] and transformers.__version__.startswith("4.57"):
        assert row(name, graphs) in csv.reader(PAGE.read_text().splitlines()), "Run `make docs`."
