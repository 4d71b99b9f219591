"""Check on a shrunk copy of the architecture the lengths that cost too much on the real weights."""

from collections.abc import Callable, Collection
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import PreTrainedModel

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.exporters.bundle.agreement import compare, judge
from onnxkiln_workers.exporters.inputs.cases import Sampler, switch_cases
from onnxkiln_workers.exporters.inputs.layout import describe_graphs, input_names
from onnxkiln_workers.exporters.inputs.signature import part_config
from onnxkiln_workers.exporters.pytorch.model import LoadedModel, seeded
from onnxkiln_workers.exporters.pytorch.reference import reference_of
from onnxkiln_workers.pipeline.runtime.progress import doing
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.targets import CPU

# The copy's switches lie past the 32 tokens of a traced step, as the real ones do.
_FIRST_SWITCH, _SWITCH_STEP = 48, 16
_VOCABULARY, _INNER_WIDTH = 128, 32
_INNER_WIDTHS = ("intermediate_size", "moe_intermediate_size", "ffn_dim", "n_inner", "d_ff")
_LENGTH_WORDS = ("window", "position", "chunk", "local", "seq_len", "topk")
# More than this, and the config has sizes under names that we do not know.
_MAX_PARAMETERS = 50_000_000

# Writes the graphs of a model for a task into a folder.
Export = Callable[[PreTrainedModel, str, Path], LoadedModel]


def check_on_a_shrunk_copy(
    source: LoadedModel, switches: Collection[int], scratch: Path, export: Export
) -> str:
    """Returns a note, and raises if the copy's export disagrees with it."""
    lengths = " and ".join(map(str, sorted(switches)))
    moved = {old: _FIRST_SWITCH + _SWITCH_STEP * n for n, old in enumerate(sorted(switches))}
    doing("checking a shrunk copy")
    with TemporaryDirectory(dir=scratch) as folder:
        try:
            copy = export(_shrunk(source.model, moved), source.task, Path(folder))
        except (MemoryError, OSError):
            raise
        except Exception as error:
            # No bound: windows and rotary switches trace rightly, and long texts are their use.
            return (
                f"The model changes its computation past {lengths} tokens. That was not checked: "
                f"it is too long for the real weights, and no shrunk copy ran ({one_line(error)})."
                " The graph takes longer texts; compare it with the model before relying on them."
            )
        if failure := _disagreement(copy, tuple(moved.values()), Path(folder)):
            raise KilnError(
                ErrorCode.PARITY_FAILED,
                f"The model changes its computation past {lengths} tokens, and the export does "
                f"not follow: a shrunk copy of it disagrees with PyTorch in {failure}. The "
                "exporter cannot trace this configuration.",
            )
    return (
        f"The model changes its computation past {lengths} tokens. The export was checked on both "
        "sides of that on a shrunk copy of the architecture, with random weights."
    )


def _disagreement(copy: LoadedModel, switches: tuple[int, ...], folder: Path) -> str | None:
    graphs = describe_graphs(folder, copy)
    sampler, runner = Sampler(copy, input_names(graphs)), GraphRunner(folder, graphs, CPU)
    for case in (case for switch in switches for case in switch_cases(sampler, switch)):
        reference = reference_of(copy, sampler.signature, case, graphs)
        for call, (label, outputs) in zip(runner.run(case), reference.calls, strict=True):
            for name, output in outputs.items():
                assert output.expected is not None
                finding = compare(call.outputs[name], output.expected, 1.0)
                if not judge(label, name, [finding]).passed:
                    return f"{name} of '{label}'"
    return None


def _shrunk(model: PreTrainedModel, moved: dict[int, int]) -> PreTrainedModel:
    config = deepcopy(model.config)
    stack = part_config(config, "decoder")
    _move_switches(stack, moved)
    _narrow(stack)
    with torch.device("meta"):
        if type(model)(config).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("its config does not shrink")
    with seeded(0), torch.no_grad():
        copy = type(model)(config).float().eval()
        # At transformers' own scale attention is nearly uniform, which hides wrong positions.
        for weight in (weight for weight in copy.parameters() if weight.ndim == 2):
            weight.normal_(std=weight.shape[1] ** -0.5)
    return copy


def _move_switches(config: Any, moved: dict[int, int]) -> None:
    found = set()
    for settings in (vars(config), getattr(config, "rope_scaling", None) or {}):
        for name, value in settings.items():
            if type(value) is int and value in moved and any(w in name for w in _LENGTH_WORDS):
                settings[name] = moved[value]
                found.add(value)
    if lost := set(moved) - found:
        raise ValueError(f"no setting holds {min(lost)}")


def _narrow(config: Any) -> None:
    """Two heads of the real size, which the rotary factors need, and one layer of each kind."""
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if getattr(config, "num_key_value_heads", None):
        config.num_key_value_heads = 2 if config.num_key_value_heads == heads else 1
    config.num_attention_heads, config.hidden_size = 2, 2 * head_size
    for name in _INNER_WIDTHS:
        if getattr(config, name, None):
            setattr(config, name, _INNER_WIDTH)
    config.vocab_size = _VOCABULARY
    for number, name in enumerate(("bos_token_id", "pad_token_id", "eos_token_id")):
        if getattr(config, name, None) is not None:
            setattr(config, name, number)
    if kinds := list(dict.fromkeys(getattr(config, "layer_types", None) or ())):
        config.layer_types = (kinds * 2)[: max(2, len(kinds))]
    config.num_hidden_layers = max(2, len(kinds))
    if getattr(config, "max_window_layers", None):
        config.max_window_layers = 1
