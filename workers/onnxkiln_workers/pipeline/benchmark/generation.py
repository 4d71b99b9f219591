"""Time whole generations: the artifact and the plain graphs, both in the artifact's loader."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import Generation, GenerationTiming
from onnxkiln_workers.exporters.bundle.generation import LOADER, Prompt
from onnxkiln_workers.exporters.generation import onnx_generation
from onnxkiln_workers.pipeline.benchmark.timing import Rounds, interleave, median_of, speedup_of
from onnxkiln_workers.pipeline.runtime.sessions import CPU, CUDA, within_the_cpu_limit

# One sitting, of some seconds and at most some runs. It gives the figures of all sittings so far.
Race = Callable[[float, int], Generation]


def race_in_loader(plain: Path, folder: Path, provider: Provider, prompt: Prompt) -> Race:
    providers = [CUDA if provider == "cuda" else CPU]
    with within_the_cpu_limit():
        baseline, optimized = (onnx_generation.load(side, providers) for side in (plain, folder))
    # The plain graphs have no configs beside them.
    baseline.config, baseline.generation_config = optimized.config, optimized.generation_config
    sides = _Generating(baseline, prompt), _Generating(optimized, prompt)
    first: Rounds | None = None
    whole: Rounds | None = None

    def race(seconds: float, max_runs: int) -> Generation:
        nonlocal first, whole
        before = len(whole.baseline) if whole else 0
        with warnings.catch_warnings(action="ignore"):  # The report's notes have them.
            whole = interleave(*sides, seconds, whole, clock=time.perf_counter, max_runs=max_runs)
        added = whole.baseline[before:].shape
        first = Rounds(*(side.first_tokens(added) for side in sides)).after(first)
        return generation_of(LOADER, prompt, first, whole)

    return race


def generation_of(loader: str, prompt: Prompt, first: Rounds, whole: Rounds) -> Generation:
    """From each run's seconds until its first token, and until its last."""

    def timing(first: np.ndarray, whole: np.ndarray) -> GenerationTiming:
        return GenerationTiming(
            runs=whole.size,
            first_token_ms=median_of(1000 * first),
            tokens_per_second=median_of((prompt.new_tokens - 1) / (whole - first)),
            total_ms=median_of(1000 * whole),
        )

    ids = prompt.inputs.get("input_ids")
    return Generation(
        loader=loader,
        prompt_tokens=None if ids is None else ids.shape[1],
        new_tokens=prompt.new_tokens,
        baseline=timing(first.baseline, whole.baseline),
        optimized=timing(first.optimized, whole.optimized),
        speedup=speedup_of([whole]),
    )


class _Generating:
    """Each call is one generation, under the model's own settings but for sampling and length."""

    def __init__(self, model: onnx_generation.Model, prompt: Prompt) -> None:
        self._model, self._prompt = model, prompt
        self._first: list[float] = []

    def __call__(self) -> None:
        count, start = self._prompt.new_tokens, time.perf_counter()
        # Without an end token, nothing that the config forces can cut it short.
        steps = self._model.stream(
            **self._prompt.inputs, do_sample=False, max_new_tokens=count, eos_token_id=[]
        )
        next(steps)
        self._first.append(time.perf_counter() - start)
        list(steps)

    def first_tokens(self, shape: tuple[int, ...]) -> np.ndarray:
        """Of the last runs; those before them were the warm-up."""
        return np.reshape(self._first[-np.prod(shape) :], shape)
