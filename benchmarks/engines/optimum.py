"""A whole generation through Optimum's `generate`."""

from pathlib import Path

import numpy as np
import torch
from optimum import onnxruntime as runners

from benchmarks.engines import Engine, Feed, generating
from benchmarks.engines.loader import greedy, new_tokens
from benchmarks.table import Row


def load(row: Row, provider: str, folder: Path) -> Engine:
    runner = getattr(runners, row.model.auto_class.replace("Auto", "ORT"))
    model = runner.from_pretrained(folder, provider=f"{provider.upper()}ExecutionProvider")

    def generate(inputs: Feed, count: int) -> np.ndarray:
        tensors = {name: torch.from_numpy(value).to(provider) for name, value in inputs.items()}
        return new_tokens(
            row, inputs, model.generate(**tensors, **greedy(row, count)).cpu().numpy()
        )

    return generating(generate)
