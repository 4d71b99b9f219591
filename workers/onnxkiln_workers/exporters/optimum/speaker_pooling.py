"""Trace an x-vector head's masked pooling for any batch. transformers loops over the rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def pooling_in_the_graph(model: Any) -> Iterator[None]:
    """The loop still runs, but nothing reads its result, and so the graph does not hold it."""
    seen: dict[str, Any] = {}

    def keep_mask(_module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        seen["mask"] = kwargs.get("attention_mask")

    def keep_frames(_module: Any, _args: Any, frames: torch.Tensor) -> None:
        seen["frames"] = frames

    def pool(_module: Any, _args: Any) -> torch.Tensor | None:
        if seen["mask"] is None:
            return None
        frames, lengths = seen["frames"], seen["mask"].sum(1)
        lengths = model._get_tdnn_output_lengths(model._get_feat_extract_output_lengths(lengths))
        real = (torch.arange(frames.shape[1]) < lengths[:, None]).to(frames.dtype)[..., None]
        count = real.sum(1)
        mean = (frames * real).sum(1) / count
        variance = (((frames - mean[:, None]) * real) ** 2).sum(1) / (count - 1)
        return torch.cat([mean, variance.sqrt()], -1)

    with ExitStack() as hooks:
        if hasattr(model, "tdnn"):
            body = model.base_model
            hooks.enter_context(body.register_forward_pre_hook(keep_mask, with_kwargs=True))
            hooks.enter_context(model.tdnn[-1].register_forward_hook(keep_frames))
            hooks.enter_context(model.feature_extractor.register_forward_pre_hook(pool))
        yield
