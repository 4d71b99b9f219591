"""Time whole generations in the engine: the artifact, and the plain graph with a growing cache."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from onnxkiln_workers.contract.measurements import Generation
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.generation import Prompt
from onnxkiln_workers.exporters.bundle.stored import read_config
from onnxkiln_workers.pipeline.benchmark.generation import Race, generation_of
from onnxkiln_workers.pipeline.benchmark.timing import MIN_ROUNDS, Rounds
from onnxkiln_workers.pipeline.consumers.genai.engine import fetch_engine
from onnxkiln_workers.pipeline.runtime.graph_files import link_or_copy
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit
from onnxkiln_workers.targets import Target
from onnxkiln_workers.targets.genai import ENGINE

_CONFIG = "genai_config.json"


def race_in_engine(bundle: Bundle, folder: Path, target: Target, prompt: Prompt) -> Race:
    sittings: list[np.ndarray] = []

    def race(seconds: float, _max_runs: int) -> Generation:  # The engine's pauses keep runs few.
        sittings.append(_sit(bundle, folder, target, prompt, seconds))
        times = np.moveaxis(np.concatenate(sittings, axis=1), -1, 0)
        first, whole = (Rounds(*sides[..., None]) for sides in times)
        return generation_of(ENGINE, prompt, first, whole)

    return race


def _sit(
    bundle: Bundle, folder: Path, target: Target, prompt: Prompt, seconds: float
) -> np.ndarray:
    """By side and run, the seconds until the first token and until the last."""
    config = read_config(folder / _CONFIG)
    config["search"]["past_present_share_buffer"] = False
    with TemporaryDirectory(dir=folder.parent) as scratch:
        plain = shutil.copytree(bundle.plain, Path(scratch, "plain"), copy_function=link_or_copy)
        (plain / _CONFIG).write_text(json.dumps(config))
        times = fetch_engine(target, Path(scratch)).call(
            "race",
            folder,
            plain=str(plain),
            threads=cpu_limit(),
            prompt=prompt.inputs["input_ids"].tolist(),
            count=prompt.new_tokens,
            rounds=MIN_ROUNDS,
            seconds=seconds,
        )
    return np.array(times)
