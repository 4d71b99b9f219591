"""How much processor time the passes take, and how that grows with the number of layers.

    .venv/bin/python benchmarks/pass_time.py

The graphs are exports of SmolLM2-135M's architecture at 30 and at 300 layers. They are narrow, so
that 300 layers export quickly; the head size, which the passes do work on, is the real one.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnx_ir as ir
from transformers import LlamaConfig, LlamaForCausalLM

from onnxkiln_workers.contract.graphs import PASS_NAMES
from onnxkiln_workers.exporters.optimum.export import export_model
from onnxkiln_workers.passes.options import PassOptions
from onnxkiln_workers.passes.run import run_passes

LAYERS = (30, 300)
ROUNDS = 3
MAX_SECONDS = 10  # at 30 layers
MAX_GROWTH = 15  # for ten times the layers; quadratic growth would give 100


def export(layers: int, folder: Path) -> Path:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=192,
        intermediate_size=64,
        num_attention_heads=3,
        num_key_value_heads=1,
        num_hidden_layers=layers,
    )
    return export_model(LlamaForCausalLM(config).eval(), "text-generation", folder)[0]


def main() -> int:
    seconds: dict[int, list[float]] = {layers: [] for layers in LAYERS}
    with tempfile.TemporaryDirectory() as folder:
        paths = {layers: export(layers, Path(folder, str(layers))) for layers in LAYERS}
        for layers in LAYERS * ROUNDS:
            model = ir.load(paths[layers])
            start = time.process_time()
            report = run_passes(model, PASS_NAMES, PassOptions(), "model.onnx")
            seconds[layers].append(time.process_time() - start)
            fused = sum(block.fused for block in report.attention)
            print(f"{report.nodes_before} nodes, {fused} blocks fused: {seconds[layers][-1]:.1f} s")
    small, large = (statistics.median(seconds[layers]) for layers in LAYERS)
    print(f"Median {small:.1f} s; ten times the layers take {large / small:.1f} times as long.")
    return int(small > MAX_SECONDS or large / small > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
