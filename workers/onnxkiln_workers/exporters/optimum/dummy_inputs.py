"""Optimum's dummy inputs, for the tasks that have no samples of their own."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.inputs.source_model import Subject

SEQUENCE_LENGTH = 21  # the export is traced at 16


def onnx_config_of(subject: Subject) -> Any:
    """Optimum's description of the export."""
    if subject.onnx_config is not None:
        return subject.onnx_config
    import optimum.exporters.onnx.model_configs  # noqa: F401  (registers the architectures)
    from optimum.exporters.tasks import TasksManager

    build = TasksManager.get_exporter_config_constructor(
        "onnx", subject.model, subject.task, library_name="transformers"
    )
    return build(subject.config, preprocessors=_preprocessors(subject))


def parts_of(subject: Subject) -> dict[str, tuple[Any, Any]]:
    """For each file of the export, the module that it was traced from and Optimum's description."""
    from optimum.exporters.onnx.utils import _get_submodels_and_onnx_configs

    _, parts = _get_submodels_and_onnx_configs(
        model=subject.model,
        task=subject.task,
        monolith=False,
        custom_onnx_configs={},
        custom_architecture=False,
        _variant="default",
        library_name="transformers",
        preprocessors=_preprocessors(subject),
    )
    return {f"{name}.onnx": part for name, part in parts.items()}


def dummy_inputs(subject: Subject, onnx_config: Any, batch: int) -> Tensors:
    """By the names of the PyTorch module's arguments."""
    shapes = {"batch_size": batch, "sequence_length": SEQUENCE_LENGTH}
    if hasattr(subject.config, "num_mel_bins") and hasattr(subject.config, "max_source_positions"):
        shapes["nb_max_frames"] = 2 * subject.config.max_source_positions
    with _seeded(batch):
        inputs = onnx_config.generate_dummy_inputs(framework="pt", **shapes)
    inputs = onnx_config.rename_ambiguous_inputs(inputs)
    return {name: value.numpy() for name, value in inputs.items() if torch.is_tensor(value)}


def _preprocessors(subject: Subject) -> list[Any]:
    return [item for item in (subject.tokenizer, subject.processor) if item is not None]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    state = random.getstate()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)
