"""The PyTorch side of a job: what an artifact is checked against."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optimum.exporters.onnx import OnnxConfig
    from torch import Tensor
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Subject:
    # In fp32 and eval mode, on the CPU, with the config that it was loaded with.
    model: PreTrainedModel
    # Optimum's name for it, without `-with-past`.
    task: str
    tokenizer: PreTrainedTokenizerBase | None = None
    # The image processor or feature extractor, or a processor that wraps one.
    processor: Any = None
    # (last_hidden_state, attention_mask) -> sentence_embedding, for a sentence-transformers model.
    sentence_head: Callable[[Tensor, Tensor], Tensor] | None = None
    # Optimum's description of the export. It is built on demand when missing.
    onnx_config: OnnxConfig | None = None
    # Whether the artifact returns the logits of each call's last token alone.
    last_logits: bool = False

    @property
    def config(self) -> Any:
        return self.model.config
