"""The inputs that a model's user gives and the outputs that they get, where Optimum has fewer."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from onnxkiln_workers.exporters.checkpoint.architectures import FEATURES
from onnxkiln_workers.exporters.checkpoint.loading import is_own_class, leftovers_of
from onnxkiln_workers.exporters.inputs.emitted import emitted_inputs
from onnxkiln_workers.exporters.inputs.signature import MODALITIES
from onnxkiln_workers.exporters.inputs.source_model import SourceModel
from onnxkiln_workers.exporters.optimum.rotary import has_rotary
from onnxkiln_workers.exporters.pytorch.input_edits import Companion
from onnxkiln_workers.exporters.pytorch.state import unchanged

Axes = dict[int, str]


# By its name and the main input. Feature extractors give their masks in int32.
_COMPANIONS = {
    "attention_mask": (
        Companion("input_ids", (0, 1), 1),
        Companion("input_values", (0, 1), 1, torch.int32),
        Companion("input_features", (0, 1), 1, torch.int32),
    ),
    "token_type_ids": (Companion("input_ids", (0, 1), 0),),
    "pixel_mask": (Companion("pixel_values", (0, 2, 3), 1),),
}
_POSITIONS = Companion("input_ids", (0, 1), None)
# Finding them takes a call of the model.
_FURTHER_OUTPUTS: WeakKeyDictionary[PreTrainedModel, dict[str, Axes]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Additions:
    """To Optimum's description of a model that is one graph and does not generate."""

    # Those that Optimum lacks, and any of its own that a caller may leave out.
    optional_inputs: dict[str, Companion] = field(default_factory=dict)
    outputs: dict[str, Axes] = field(default_factory=dict)


def additions_of(source: SourceModel, model: PreTrainedModel, config: Any) -> Additions:
    declared, wanted = config.inputs, emitted_inputs(source)
    if source.processor is None and MODALITIES.get(source.main_input) == "audio":
        wanted |= {*filter(source.accepts, ["attention_mask"])}  # The user's own may give one.
    inputs = {
        name: companion
        for name in sorted(wanted - set(declared))
        for companion in _COMPANIONS.get(name, ())
        if companion.main in declared and len(declared[companion.main]) <= 4
    }
    # sentence-transformers gives no positions. Optimum's class drops an optional input, which
    # changes nothing for rotary positions that count a row's tokens.
    may_do_without = source.task == FEATURES and (source.embeds_sentences or has_rotary(model))
    if "position_ids" in declared and may_do_without:
        inputs["position_ids"] = _POSITIONS
    if source.embeds_sentences or not is_own_class(model):
        return Additions(inputs)
    if model not in _FURTHER_OUTPUTS:
        _FURTHER_OUTPUTS[model] = _further_outputs(model, config)
    return Additions(inputs, _FURTHER_OUTPUTS[model])


def add_to_config(additions: Additions, model: PreTrainedModel, config: Any) -> None:
    inputs, outputs = config.inputs, config.outputs | additions.outputs
    added = {name: each for name, each in additions.optional_inputs.items() if name not in inputs}
    if not added and not additions.outputs:
        return
    for name, each in added.items():
        inputs[name] = {place: f"{name}_{place}" for place in range(len(each.axes))}
    plain = object.__new__(type(config))
    plain.__dict__ = vars(config)
    generate, select = (
        type(config).generate_dummy_inputs,
        plain.generate_dummy_inputs_for_validation,
    )

    def generate_all(_: Any, framework: str = "pt", **shapes: int) -> dict[str, Any]:
        dummies = generate(plain, framework=framework, **shapes)
        for name, each in added.items():
            value = _dummy(each, dummies[each.main].shape)
            dummies[name] = value if framework == "pt" else value.numpy()
        return dummies

    def select_traced(_: Any, dummies: dict[str, Any], names: list[str]) -> dict[str, Any]:
        """The trace drops an input that the model does not read."""
        return select({n: v for n, v in dummies.items() if n in names or n not in added}, names)

    def patch(_: Any, *args: Any, **kwargs: Any) -> Any:
        patcher = type(plain).patch_model_for_export(config, *args, **kwargs)
        forward, renamed = patcher.patched_forward, config.torch_to_onnx_output_map

        @functools.wraps(forward)
        def in_order(*args: Any, **kwargs: Any) -> dict[str, Any]:
            """The exporter names outputs by their place."""
            found = with_inner_outputs(model, functools.partial(forward, *args, **kwargs))
            found = {renamed.get(name, name): value for name, value in found.items()}
            return {name: found[name] for name in outputs}

        patcher.patched_forward = in_order if additions.outputs else forward
        return patcher

    # `inputs` and `outputs` are properties, so only a class can replace them.
    members = {
        "inputs": inputs,
        "outputs": outputs,
        "generate_dummy_inputs": generate_all,
        "generate_dummy_inputs_for_validation": select_traced,
        "patch_model_for_export": patch,
    }
    config.__class__ = type(type(config).__name__, (type(config),), members)


def with_inner_outputs(model: torch.nn.Module, call: Callable[[], Any]) -> dict[str, Any]:
    """What `call` returns, and what a class with a projection keeps to itself of its body's."""
    inner: dict[str, Any] = {}

    def keep(_module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, Mapping) and "pooler_output" in output:
            inner["pooler_output"] = output["pooler_output"]

    with ExitStack() as hooks:
        for child in model.children():
            hooks.enter_context(child.register_forward_hook(keep))
        outputs = call()
    return inner | dict(outputs) if isinstance(outputs, Mapping) else {}


def _dummy(companion: Companion, main_shape: tuple[int, ...]) -> torch.Tensor:
    """Its last row ends otherwise, so that the model takes no short cut."""
    shape = [main_shape[axis] for axis in companion.axes]
    value = torch.full(shape, companion.default or 0, dtype=companion.dtype)
    value[-1, ..., shape[-1] * 3 // 4 + 1 :] = 1 - (companion.default or 0)
    return value


def _further_outputs(model: PreTrainedModel, config: Any) -> dict[str, Axes]:
    parameters = inspect.signature(model.forward).parameters
    shapes = {"sequence_length": 3}
    if hasattr(model.config, "num_mel_bins") and hasattr(model.config, "max_source_positions"):
        shapes["nb_max_frames"] = 2 * model.config.max_source_positions
    dummies = config.rename_ambiguous_inputs(config.generate_dummy_inputs("pt", **shapes))
    if not set(dummies) <= set(parameters):
        return {}  # Only Optimum's patched model takes them.
    with torch.no_grad(), unchanged(model):
        returned = model(**dummies)
    if not isinstance(returned, Mapping):
        return {}
    tensors = {
        config.torch_to_onnx_output_map.get(name, name): value
        for name, value in returned.items()
        if torch.is_tensor(value) and value.ndim and "loss" not in name
    }
    if not set(config.outputs) <= {*tensors, "pooler_output"}:
        return {}  # Optimum's patches make the outputs.
    if any("pooler" in key.split(".") for key in leftovers_of(model).random):
        tensors.pop("pooler_output", None)
    further = {name: value for name, value in tensors.items() if name not in config.outputs}
    return {name: _axes(name, value, config.inputs, dummies) for name, value in further.items()}


def _axes(name: str, value: torch.Tensor, inputs: dict[str, Axes], dummies: dict[str, Any]) -> Axes:
    """Free but for a vector's width.

    Optimum's loader can size an output only by its inputs' names, and onnxruntime takes two axes
    of one name to be equal. So a name is shared only where nothing else could have that size.
    """
    axes = {axis: f"{name}_{axis}" for axis in range(max(1, value.ndim - (value.ndim < 4)))}
    first = next(iter(dummies.values()))
    if {own.get(0) for own in inputs.values()} == {"batch_size"} and len(value) == len(first):
        axes[0] = "batch_size"
    if "input_ids" in dummies and "pixel_values" not in dummies:
        is_by_token = value.ndim == 3 and value.shape[:2] == dummies["input_ids"].shape
        axes |= {1: inputs["input_ids"][1]} if is_by_token else {}
    return axes
