"""A loaded model as Optimum sees it: its parts, and their dummy inputs."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from optimum.exporters.onnx.utils import _get_submodels_and_onnx_configs
from optimum.exporters.tasks import TasksManager

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.inputs.signature import Signature, signature_of
from onnxkiln_workers.exporters.optimum.calls import (
    continued,
    part_outputs,
    translated,
    whole_outputs,
)
from onnxkiln_workers.exporters.optimum.classes import encoder_alone_config
from onnxkiln_workers.exporters.optimum.interface import Additions, add_to_config, additions_of
from onnxkiln_workers.exporters.optimum.tracing import trace_at_the_configured_image_size
from onnxkiln_workers.exporters.pytorch.model import Answers, LoadedModel, seeded

DUMMY_LENGTH = 21  # the export is traced at 16


@dataclass
class TorchModel(LoadedModel):
    def outputs(self, case: Case) -> Tensors:
        if case.file and (
            self.has_towers or signature_of(self).reads == "dummy" or case.source_names
        ):
            return part_outputs(*self.parts()[case.file], case)
        return whole_outputs(self, case)

    def decode(self, signature: Signature, case: Case, names: Collection[str]) -> Answers:
        assert case.decoding is not None
        if signature.decoder == "causal":
            return continued(self, case.decoding, "position_ids" in names)
        return translated(self, signature, case, case.decoding)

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
