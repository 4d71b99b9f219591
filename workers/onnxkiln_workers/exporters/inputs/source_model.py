"""What the inputs of a model are made from, whether it is a PyTorch model or ONNX graphs."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.cases import Case


class SourceModel(Protocol):
    task: str  # Optimum's name for it, without `-with-past`
    tokenizer: Any
    # The image processor or feature extractor, or a processor that wraps one.
    processor: Any
    # Whether the artifact returns the logits of each call's last token alone.
    last_logits: bool

    config: Any  # as transformers reads it
    main_input: str  # of the whole model, or of its encoder
    parameters: int
    # Some models number their positions from just past the padding id, and so have fewer.
    position_offset: int
    embeds_sentences: bool

    @property
    def has_towers(self) -> bool:
        """Whether it embeds texts and images apart, to compare them."""

    @property
    def reads_padding(self) -> bool:
        """Whether a text's embedding depends on how far it is padded."""

    @property
    def end_tokens(self) -> Sequence[int]: ...

    def accepts(self, name: str) -> bool:
        """Whether it takes an input of this name."""

    def greedy_tokens(self, inputs: Tensors, count: int, pad: int) -> np.ndarray:
        """Generate up to `count` tokens, and return all that the decoder read on the way."""

    # For a task without samples of its own.

    def dummy_cases(self, name: str, batch: int) -> list[Case]:
        """One for each graph."""

    def dummy_encoder_inputs(self, batch: int) -> Tensors: ...

    def dummy_axes(self) -> dict[str, Any]:
        """For each input that the graph, or its encoder, will have: its free axes."""
