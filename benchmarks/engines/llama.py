"""A GGUF file in llama.cpp."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from llama_cpp import Llama

from benchmarks import cases
from benchmarks.engines import Engine, Feed, generating
from benchmarks.table import Row
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit


def load(row: Row, provider: str, folder: Path) -> Engine:
    model = _opened(folder)

    def generate(inputs: Feed, count: int) -> list[int]:
        model.reset()  # It would otherwise find the prompt in its cache.
        return list(islice(model.generate(inputs["input_ids"][0].tolist(), temp=0), count))

    return generating(generate)


def outputs(row: Row, provider: str, plain: Path, folder: Path) -> Iterator[np.ndarray]:
    model = _opened(folder, logits_all=True)
    for case in cases.read(plain):
        model.reset()
        model.eval(case["input_ids"][0].tolist())
        yield model.scores[None, : model.n_tokens].copy()


def _opened(folder: Path, **options: bool) -> Llama:
    # The binding's defaults are half the cores and no flash attention; llama.cpp's own are these.
    threads = {"n_threads": cpu_limit(), "n_threads_batch": cpu_limit()}
    # Mapped weights could be dropped from memory while the others take their turns.
    options |= {"flash_attn": True, "use_mmap": False, "verbose": False}
    return Llama(str(folder / "model.gguf"), **threads, **options)
