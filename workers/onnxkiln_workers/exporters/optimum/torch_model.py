"""A loaded PyTorch model as a source: what it takes, its dummy inputs, and how it generates."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from optimum.exporters.onnx.utils import _get_submodels_and_onnx_configs
from optimum.exporters.tasks import TasksManager
from transformers import LogitsProcessorList, PreTrainedModel

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.checkpoint.loading import encoder_alone_config
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.optimum.interface import Additions, add_to_config, additions_of
from onnxkiln_workers.exporters.optimum.tracing import trace_at_the_configured_image_size
from onnxkiln_workers.pipeline.runtime.sessions import no_cuda

DUMMY_LENGTH = 21  # the export is traced at 16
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
class TorchModel:
    """A `SourceModel`."""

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

    def export_config(self) -> Any:
        if (encoder_alone := encoder_alone_config(self.model)) is not None:
            return encoder_alone
        build = TasksManager.get_exporter_config_constructor(
            "onnx", self.model, self.task, library_name="transformers"
        )
        return build(self.config, preprocessors=self.preprocessors)

    @cached_property
    def additions(self) -> Additions:
        """To Optimum's inputs and outputs."""
        if signature_of(self).decoder or list(parts := self._split(self.task)) != ["model"]:
            return Additions()
        with seeded(0):
            return additions_of(self, *parts["model"])

    def parts(self, task: str | None = None) -> dict[str, tuple[Any, Any]]:
        """For each file of the export, the module that it is traced from, and its description.

        `task` is Optimum's name, where that has `-with-past`.
        """
        parts = self._split(task or self.task)
        if "model" in parts:
            add_to_config(self.additions, *parts["model"])
        return {f"{name}.onnx": part for name, part in parts.items()}

    def _split(self, task: str) -> dict[str, tuple[Any, Any]]:
        if (encoder_alone := encoder_alone_config(self.model)) is not None:
            return {"model": (self.model, encoder_alone)}
        _, parts = _get_submodels_and_onnx_configs(
            self.model,
            task,
            monolith=False,
            custom_onnx_configs={},
            custom_architecture=False,
            _variant="default",
            library_name="transformers",
            preprocessors=self.preprocessors,
        )
        if not self.preprocessors:
            for _, config in parts.values():
                trace_at_the_configured_image_size(config)
        return parts

    def dummy_cases(self, name: str, batch: int) -> list[Case]:
        parts = self.parts()
        return [
            self.dummy_case(file, config, f"{name}, {file}" if len(parts) > 1 else name, batch)
            for file, (_, config) in parts.items()
        ]

    def dummy_case(self, file: str, config: Any, name: str = "", batch: int = 1) -> Case:
        inputs = self._dummy_inputs(config, batch)
        names = {config.torch_to_onnx_input_map.get(own, own): own for own in inputs}
        return Case(name, {name: inputs[own] for name, own in names.items()}, None, file, names)

    def dummy_encoder_inputs(self, batch: int) -> Tensors:
        return self._dummy_inputs(self.export_config().with_behavior("encoder"), batch)

    def dummy_axes(self) -> dict[str, Any]:
        with suppress(Exception):  # The export will fail too, and says why.
            config = self.export_config()
            return (
                config.with_behavior("encoder") if signature_of(self).decoder else config
            ).inputs
        return {}

    def _dummy_inputs(self, onnx_config: Any, batch: int) -> Tensors:
        """Optimum's, by the names of the PyTorch module's arguments."""
        shapes = {"batch_size": batch, "sequence_length": DUMMY_LENGTH}
        if hasattr(self.config, "num_mel_bins") and hasattr(self.config, "max_source_positions"):
            shapes["nb_max_frames"] = 2 * self.config.max_source_positions
        with seeded(batch):
            inputs = onnx_config.generate_dummy_inputs(framework="pt", **shapes)
        inputs = onnx_config.rename_ambiguous_inputs(inputs)
        return {name: value.numpy() for name, value in inputs.items() if torch.is_tensor(value)}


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
