"""The source model in eager PyTorch."""

from pathlib import Path

import torch
import transformers

from benchmarks.engines import Calls, Engine, Feed
from benchmarks.table import CUDA, Row


def load(row: Row, provider: str, graph: Path) -> Engine:
    auto_class = getattr(transformers, row.model.auto_class)
    model = auto_class.from_pretrained(row.model.hub_id, dtype=torch.float32).eval().to(provider)
    torch.backends.cuda.matmul.allow_tf32 = True  # as in onnxruntime's default session
    torch.set_grad_enabled(False)

    def call(inputs: dict, layers: list) -> torch.Tensor:
        if row.encoder:
            return model.get_encoder()(**inputs)[0]
        if row.source:
            return model(
                decoder_input_ids=inputs["input_ids"],
                attention_mask=inputs.get("encoder_attention_mask"),
                encoder_outputs=(inputs["encoder_hidden_states"],),
                past_key_values=transformers.EncoderDecoderCache.from_legacy_cache(layers),
            )[0]
        if row.cache:
            inputs = inputs | {
                "past_key_values": transformers.DynamicCache.from_legacy_cache(layers)
            }
        return model(**inputs, **({"logits_to_keep": 1} if row.model.logits == "last" else {}))[0]

    def bind(feed: Feed) -> Calls:
        inputs, layers = {}, {}
        for name, array in feed.items():
            tensor = torch.from_numpy(array).to(provider)
            if name.startswith("past_key_values."):
                layers.setdefault(name.split(".")[1], []).append(tensor)
            else:
                inputs[name] = tensor

        def run() -> torch.Tensor:
            result = call(inputs, list(layers.values()))
            if provider == CUDA:
                torch.cuda.synchronize()
            return result

        return run, lambda: run().cpu().numpy()

    return bind
