"""Time the trace's artifacts against Optimum's: `python -m benchmarks.routes FOLDER [MODEL ...]`.

The artifacts stay in the folder, and are built only if they are not there. Exits 1 if a traced one
is over 5% slower.
"""

import runpy
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from onnxruntime import SessionOptions

from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.pipeline.benchmark.timing import interleave, speedup_of
from onnxkiln_workers.pipeline.runtime.sessions import open_session

ROUTES = ("optimum", "traced")
# Each workload's rows: their lengths, and how many tokens are generated.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": [([16], 0), ([128], 0), ([128, 90, 40, 12], 0)],
    "google/vit-base-patch16-224": [([], 0)],
    "google-t5/t5-small": [([128], 1), ([32], 32), ([64, 30, 12, 9], 16)],
    "HuggingFaceTB/SmolLM2-135M-Instruct": [([128], 1), ([16], 32), ([32, 20, 12, 9], 16)],
}
LEAST, SECONDS = 0.95, 15


def built(folder: Path, model: str, route: str) -> Path:
    artifact = folder / f"{model.replace('/', '--')}--{route}"
    if not artifact.exists():
        command = [Path(sys.executable).with_name("onnxkiln"), "optimize", model, "-o", artifact]
        flags = ["--exporter", route, "--no-benchmark"]
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
    return artifact


def call_of(artifact: Path, lengths: list[int], new: int) -> Callable[[], object]:
    """Generation goes through the artifact's own loader, as the two routes' graphs differ."""
    random = np.random.default_rng(0)
    feed = {"pixel_values": random.standard_normal((1, 3, 224, 224), np.float32)}
    if lengths:
        is_causal = new and (artifact / "model.onnx").exists()
        mask = mask_of(lengths, "left" if is_causal else "right")
        feed = {"input_ids": random.integers(1000, 20000, mask.shape), "attention_mask": mask}
    if new:
        options = SessionOptions()  # Threads that spin on would slow the other side.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        load = runpy.run_path(str(artifact / "onnx_generation.py"))["load"]
        generate = load(artifact, session_options=options).generate
        return partial(generate, **feed, max_new_tokens=new, min_new_tokens=new, do_sample=False)
    session = open_session(artifact / "model.onnx")
    feed["token_type_ids"] = np.zeros_like(next(iter(feed.values())))
    return partial(session.run, None, {v.name: feed[v.name] for v in session.get_inputs()})


def main(folder: Path, models: list[str]) -> None:
    missed = False
    for model in models:
        artifacts = [built(folder, model, route) for route in ROUTES]
        for route, artifact in zip(ROUTES, artifacts, strict=True):
            report = Report.model_validate_json((artifact / "report.json").read_bytes())
            error = max(case.error or 0 for case in report.parity.cases)
            fused = [block.fused for graph in report.graphs for block in graph.attention]
            print(f"{model}, {route}: error {error:.0e}, {sum(fused)} of {len(fused)} fused")
        for lengths, new in MODELS[model]:
            rounds = None
            for order in (1, -1):  # Each is loaded once first, and once second.
                calls = [call_of(artifact, lengths, new) for artifact in artifacts[::order]]
                rounds = interleave(*calls[::order], SECONDS, rounds)
            speed = speedup_of([rounds])
            figures = f"{speed.value:.2f}x ({speed.low:.2f} to {speed.high:.2f})"
            print(f"  rows of {lengths}, {new} new tokens: {figures}", flush=True)
            missed |= speed.value < LEAST
    sys.exit(missed)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(MODELS))
