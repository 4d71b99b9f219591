"""What is replaced while a model is traced: always a mechanism, in whichever model has it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.integrations import sdpa_attention

from onnxkiln_workers.exporters.pytorch.state import unchanged
from onnxkiln_workers.exporters.traced.experts import experts_in_the_graph
from onnxkiln_workers.exporters.traced.operators import Respelled
from onnxkiln_workers.exporters.traced.rotary import rotary_in_the_graph
from onnxkiln_workers.exporters.traced.scans import SCANS


@contextmanager
def traceable(model: torch.nn.Module, fuses_experts: bool = True) -> Iterator[None]:
    """Afterwards the model is as it came, since it is the reference for parity."""
    replaced: list[tuple[Any, str, Any]] = [
        # Without a mask, causal attention would be right for the traced lengths only.
        (masking_utils, "_ignore_causal_mask_sdpa", lambda *_: False),
        (masking_utils, "_ignore_bidirectional_mask_sdpa", _masks_nothing),
        (masking_utils, "_vmap_expansion_sdpa", _by_broadcasting),
        (sdpa_attention, "use_gqa_in_sdpa", lambda *_: False),
    ]
    for kind in {type(module) for module in model.modules()}:
        file = sys.modules[kind.__module__]
        replaced += [(file, name, scan) for name, scan in SCANS.items() if hasattr(file, name)]
        if hasattr(kind, "resize_positional_embeddings"):
            replaced.append((kind, "resize_positional_embeddings", staticmethod(_resized_table)))
    with unchanged(model), ExitStack() as patches:
        for owner, name, replacement in replaced:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        with rotary_in_the_graph(model), experts_in_the_graph(model, fuses_experts), Respelled():
            yield


def _masks_nothing(padding: Tensor | None, _length: Any, window: int | None = None) -> bool:
    return padding is None and window is None


def _by_broadcasting(allows: Any) -> Any:
    """The tracer cannot see into `vmap`."""

    def mask(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        allowed = allows(batch[:, None, None, None], head[:, None, None], query[:, None], key)
        return allowed.expand(batch.shape[0], 1, query.shape[0], key.shape[0])

    return mask


def _resized_table(table: Tensor, spatial_shapes: Tensor, max_length: Any) -> Tensor:
    """A square of position embeddings, resized to each image's own grid of patches.

    transformers loops over the images and reads their sizes into Python. This is the same
    antialiased bilinear filter, with its weights computed for every patch.
    """
    heights, widths = spatial_shapes[:, :1], spatial_shapes[:, 1:]
    patches = torch.arange(max_length)[None]
    patches = patches * (patches < heights * widths)  # Padding takes the first patch's.
    rows = torch.div(patches, widths, rounding_mode="trunc")

    def weights(places: Tensor, sizes: Tensor, side: int) -> Tensor:
        scale = (side / sizes.float())[..., None]
        distances = torch.arange(side) + 0.5 - (places[..., None] + 0.5) * scale
        triangle = (1 - distances.abs() / scale.clamp(min=1)).clamp(min=0)
        return triangle / triangle.sum(-1, keepdim=True)

    down = weights(rows, heights, int(table.shape[0]))
    across = weights(patches - rows * widths, widths, int(table.shape[1]))
    return (down[..., None] * across[:, :, None]).flatten(2) @ table.flatten(0, 1)
