"""A loaded PyTorch model as a source: what it takes, and how it generates."""

import inspect
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, PreTrainedModel

from onnxkiln_workers.exporters.bundle.agreement import (
    MAX_BOUND,
    Expected,
    Tensors,
    compare,
    expect,
)
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.inputs.signature import EMBEDDING_TASKS, Signature
from onnxkiln_workers.exporters.inputs.text import vocabulary_of
from onnxkiln_workers.pipeline.runtime.sessions import no_cuda

# For each call of a case (the encoder or whole model, then each of the decoder's), its outputs.
Answers = list[dict[str, Expected]]

# One repeatable sequence of tokens, whatever the generation config asks for. Some of its searches
# would make transformers ask to download code.
PLAIN_SEARCH = {
    "do_sample": False,
    "num_return_sequences": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "penalty_alpha": None,
    "return_dict_in_generate": False,
}


@dataclass
class LoadedModel(ABC):
    """A `SourceModel`. Each producer calls it as its release of transformers wants."""

    model: PreTrainedModel  # in fp32 and eval mode, on the CPU
    task: str
    tokenizer: Any = None
    processor: Any = None
    # (last_hidden_state, attention_mask) -> sentence_embedding, for a sentence-transformers model.
    sentence_head: Any = None
    last_logits: bool = False

    def __post_init__(self) -> None:
        model = self.model
        self.config, self.main_input = model.config, model.main_input_name
        self.parameters = sum(weight.numel() for weight in model.parameters())
        self.embeds_sentences = self.sentence_head is not None
        self.preprocessors = [item for item in (self.tokenizer, self.processor) if item is not None]
        tables = (m for name, m in model.named_modules() if name.endswith("position_embeddings"))
        pads = [m.padding_idx + 1 for m in tables if getattr(m, "padding_idx", None)]
        self.position_offset = int(pads[0]) if pads else 0

    @property
    def end_tokens(self) -> Any:
        return np.ravel(self.model.generation_config.eos_token_id)

    @property
    def has_towers(self) -> bool:
        embeds = all(hasattr(self.model, f"get_{side}_features") for side in ("text", "image"))
        reads = self.accepts("input_ids") and self.accepts("pixel_values")
        return embeds and reads and self.task in EMBEDDING_TASKS and not self.accepts("labels")

    @cached_property
    def reads_padding(self) -> bool:
        """SigLIP takes the last position for the text, whether or not that is padding."""
        vocabulary, found = vocabulary_of(self, "encoder"), []
        for padding in (0, 2):
            mask = np.pad(np.ones((1, 4), np.int64), [(0, 0), (0, padding)])
            with torch.no_grad():
                result = self.model.get_text_features(
                    **as_torch({"input_ids": vocabulary.fill(mask), "attention_mask": mask})
                )
            found.append(getattr(result, "pooler_output", result).numpy())
        error = compare(found[0], expect(found[1])).error
        return error is not None and error > MAX_BOUND

    def accepts(self, name: str) -> bool:
        return name in inspect.signature(self.model.forward).parameters

    def search_settings(self, pad: int, **settings: Any) -> dict[str, Any]:
        """Whatever these leave open comes from the model's generation config."""
        padless = self.model.generation_config.pad_token_id is None
        return PLAIN_SEARCH | settings | ({"pad_token_id": pad} if padless else {})

    def greedy_tokens(self, inputs: Tensors, count: int, pad: int) -> np.ndarray:
        steps = []

        def record(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            steps.append(ids.numpy().copy())  # Some models cut their prompt from what they return.
            return scores

        settings = self.search_settings(pad, num_beams=1, max_new_tokens=count)
        generate(self.model, inputs, settings, record)
        return max(steps, key=np.shape)

    @abstractmethod
    def outputs(self, case: Case) -> Tensors:
        """Of a case that is one call, by their names in the graph."""

    @abstractmethod
    def decode(self, signature: Signature, case: Case, names: Collection[str]) -> Answers:
        """Of a case that has a decoding. `names` are the graphs' inputs."""

    @abstractmethod
    def dummy_cases(self, name: str, batch: int) -> list[Case]: ...

    @abstractmethod
    def dummy_encoder_inputs(self, batch: int) -> Tensors: ...

    @abstractmethod
    def dummy_axes(self) -> dict[str, Any]: ...


def as_torch(inputs: Tensors) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(value) for name, value in inputs.items()}


def generate(
    model: Any, inputs: Tensors, settings: dict[str, Any], on_scores: Callable | None = None
) -> np.ndarray:
    """Through a PyTorch model, or through Optimum's class around an artifact."""
    tensors = {name: value.to(model.device) for name, value in as_torch(inputs).items()}
    processors = LogitsProcessorList([on_scores] if on_scores else [])
    with torch.no_grad():
        tokens = model.generate(**tensors, **settings, logits_processor=processors)
    return tokens.cpu().numpy()


def require_gpu() -> None:
    """Optimum's classes hand PyTorch's tensors to the GPU, and so need a CUDA build of it."""
    if not torch.cuda.is_available():
        raise no_cuda(f"PyTorch {torch.__version__} cannot use the GPU")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    state = random.getstate()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)
