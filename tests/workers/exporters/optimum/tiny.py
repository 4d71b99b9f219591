"""Tiny checkpoints of classes that the zoo lacks, and a way to call their artifacts."""

import numpy as np
import onnxruntime
import torch
import transformers

from tests.zoo.models import draw_weights
from tests.zoo.table import TOKENS

STACK = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = STACK | TOKENS | {"max_position_embeddings": 96}
VISION = STACK | {"image_size": 32, "patch_size": 8}


def saved(folder, class_name, settings, *preprocessors):
    model_class = getattr(transformers, class_name)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**settings))
        draw_weights(model, 1.3)
    for part in (model, *preprocessors):
        part.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def run(folder, **feed):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    outputs = session.run(None, {name: np.asarray(value) for name, value in feed.items()})
    return dict(zip((item.name for item in session.get_outputs()), outputs, strict=True))


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-4 * float(want.abs().max()))
