"""Have a speech model's graphs write whole transcripts, as the artifact's own loader does."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet
from onnxkiln_workers.exporters.bundle.cases import Feed
from onnxkiln_workers.exporters.bundle.generation import LOADER
from onnxkiln_workers.exporters.bundle.stored import read_config
from onnxkiln_workers.exporters.generation import onnx_generation
from onnxkiln_workers.pipeline.runtime.progress import counted
from onnxkiln_workers.pipeline.runtime.sessions import CPU, CUDA, within_the_cpu_limit

# A batch goes on until its last row ends, and one clip may loop up to the limit.
_ROWS = 4


def transcribe(
    folder: Path, files: Path, provider: Provider, batches: Sequence[Feed], max_tokens: int
) -> Iterator[tuple[int, ...]]:
    """Each row's greedy tokens. The configs lie in `files`, as the plain graphs have none."""
    with within_the_cpu_limit():
        model = onnx_generation.load(folder, [CUDA if provider == "cuda" else CPU])
    model.config = read_config(files / "config.json")
    in_config = {name: v for name, v in model.config.items() if name in onnx_generation.DEFAULTS}
    model.generation_config = read_config(files / "generation_config.json") or in_config
    settings: dict[str, Any] = {
        "do_sample": False,
        "max_new_tokens": None,
        "max_length": max_tokens,
    }
    parts = [
        {name: value[start : start + _ROWS] for name, value in batch.items()}
        for batch in batches
        for start in range(0, len(next(iter(batch.values()))), _ROWS)
    ]
    for inputs in counted(parts, "transcript batch"):
        with warnings.catch_warnings(action="ignore"):  # The report's notes have them.
            tokens = model.generate(**inputs, **settings)
        yield from map(tuple, tokens.tolist())


def without_scores_out_of_reach(samples: AccuracySet, files: Path) -> AccuracySet:
    """An ONNX source gets the loader only if that works on its graphs."""
    scoring = samples.scoring
    if not scoring or scoring.head != "generated" or (files / LOADER).exists():
        return samples
    cause = f"A word error rate needs {LOADER}, which cannot run these graphs."
    if scoring.max_drop is not None:
        message = f"max_score_drop cannot be judged. {cause} Leave the bound out."
        raise KilnError(ErrorCode.INVALID_VALUE, message)
    note = f"The labels were not used. {cause}"
    return replace(samples, scoring=None, notes=(note, *samples.notes))
