"""A whole generation through `onnx_generation.py`: the artifact's own copy, if it has one."""

import runpy
from pathlib import Path

import numpy as np

from benchmarks.engines import WHISPER_SETTINGS, Engine, Feed, generating
from benchmarks.table import Row
from onnxkiln_workers.exporters.generation import onnx_generation


def load(row: Row, provider: str, folder: Path) -> Engine:
    own = folder / "onnx_generation.py"
    opened = runpy.run_path(str(own))["load"] if own.exists() else onnx_generation.load
    model = opened(folder, [f"{provider.upper()}ExecutionProvider"])

    def generate(inputs: Feed, count: int) -> np.ndarray:
        return new_tokens(row, inputs, model.generate(**inputs, **greedy(row, count)))

    return generating(generate)


def greedy(row: Row, count: int) -> dict:
    """The settings of transformers' `generate` for exactly `count` tokens."""
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return lengths | {"do_sample": False} | (WHISPER_SETTINGS if row.model.hears else {})


def new_tokens(row: Row, inputs: Feed, result: np.ndarray) -> np.ndarray:
    """Its result begins with the prompt or the start token, but for Whisper."""
    if row.model.hears:
        return result[0]
    return result[0, 1 if row.model.has_two_stacks else inputs["input_ids"].shape[1] :]
