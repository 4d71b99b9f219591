"""A folder in onnxruntime-genai."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

from benchmarks import cases
from benchmarks.engines import Engine, Feed, generating
from benchmarks.table import Row
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit

MAX_BATCH = 32  # the engine's limit


def load(row: Row, provider: str, folder: Path) -> Engine:
    model = _opened(folder)

    def generate(inputs: Feed, count: int) -> np.ndarray:
        prompt = inputs["input_ids"]
        generator = _started(model, prompt, prompt.size + count)
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0)[prompt.size :].copy()

    return generating(generate)


def outputs(row: Row, provider: str, plain: Path, folder: Path) -> Iterator[np.ndarray]:
    """The engine shows only the last logits, so texts of one length are forced step by step."""
    model = _opened(folder)
    for ids in _batches(plain):
        generator = _started(model, ids[:, :1], ids.shape[1] + 1)
        steps = [generator.get_logits()[:, -1].copy()]
        for tokens in ids.T[1:]:
            forced = np.zeros_like(steps[0])
            forced[np.arange(len(ids)), tokens] = 1
            generator.set_logits(forced[:, None])
            generator.generate_next_token()
            steps.append(generator.get_logits()[:, -1].copy())
        yield from np.stack(steps, 1)[:, None]


def _opened(folder: Path) -> genai.Model:
    """By itself, the engine takes half of the cores."""
    config, options = genai.Config(str(folder)), {"intra_op_num_threads": cpu_limit()}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return genai.Model(config)


def _batches(plain: Path) -> Iterator[np.ndarray]:
    for _, texts in groupby((case["input_ids"][0] for case in cases.read(plain)), len):
        ids = np.stack(list(texts))
        yield from np.split(ids, range(MAX_BATCH, len(ids), MAX_BATCH))


def _started(model: genai.Model, prompts: np.ndarray, length: int) -> genai.Generator:
    settings = genai.GeneratorParams(model)
    settings.set_search_options(
        do_sample=False, batch_size=len(prompts), min_length=length, max_length=length
    )
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompts.astype(np.int32))
    return generator
