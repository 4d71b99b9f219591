"""Merge an adapter into a staged base with peft, and stage the result in the base's place.

peft only warns of a tensor or a setting that it has no place for. Here each is a refusal.
"""

import dataclasses
import re
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from transformers import PretrainedConfig, PreTrainedModel

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.exporters.bundle.agreement import MAX_BOUND, compare, expect
from onnxkiln_workers.exporters.checkpoint.adapter import CONFIG, Adapter, unmergeable
from onnxkiln_workers.exporters.checkpoint.architectures import architectures, installed_exporter
from onnxkiln_workers.exporters.checkpoint.repository import corrupt, invalid_file
from onnxkiln_workers.exporters.checkpoint.weights import read_weights

Tensors = dict[str, Any]

_PREFIX = "base_model.model."
_WRAPPER = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
# These scale what they give a head only while it is tied.
_SCALED_WHEN_TIED = ("t5", "mt5", "longt5")
_STAGED_WEIGHTS = ("model.safetensors*", "pytorch_model.bin*", "shard-*")
# No other axis of a model has these sizes, so they show which tensors have a row for each.
_LABELS, _TOKENS = 7919, 1_000_003
# How much of an adapter's change its base may hold by chance, in standard errors.
_CHANCE = 5


def merge_adapter(
    adapter: Adapter,
    folder: Path,
    config: PretrainedConfig,
    beside: bool,
    head_from_embeddings: bool,
) -> None:
    """`config` follows the result. What neither file holds is left out, and refused later."""
    name = adapter.repository.name
    link = folder / f"tuned{Path(adapter.weights).suffix}"  # A cached file's name has no suffix.
    link.symlink_to(adapter.repository.fetch(adapter.weights).resolve())
    stored = read_weights(link, f"{adapter.weights} in {name}")
    link.unlink()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            _merge(adapter, stored, folder, config, beside, head_from_embeddings)
    except (KilnError, MemoryError, OSError):
        raise
    except Exception as error:
        lines = str(error).replace(str(folder), name).splitlines() or [""]
        # PyTorch names a tensor of the wrong shape on its second line.
        cause = next((line.strip()[:300] for line in lines if "size mismatch" in line), None)
        raise _misfit(adapter, cause or first_line(error).replace(str(folder), name)) from error


def _merge(
    adapter: Adapter,
    stored: Tensors,
    folder: Path,
    config: PretrainedConfig,
    beside: bool,
    head_from_embeddings: bool,
) -> None:
    kind = _model_class(config)
    # With added tokens, peft saves a module of `modules_to_save` once more, by its wrapper's name.
    named = {_WRAPPER.sub("", key.removeprefix(_PREFIX)): value for key, value in stored.items()}
    tensors = _fit(kind, config, named)
    model = _load(kind, folder, config, head_from_embeddings)
    probe = _probe(model)
    tuned = _attach(adapter, model, tensors)
    if beside and _holds_the_change(model):
        raise KilnError(
            ErrorCode.INVALID_MODEL_FILE,
            f"The weights in {adapter.repository.name} seem to have the adapter beside them merged "
            f"in already. If so, remove {CONFIG} and {adapter.weights}. If not, move those two to "
            "a folder of their own, and name the base in the first.",
        )
    wanted = _answer(model, probe)
    _untie_adapted_layers(model)
    merged = tuned.merge_and_unload()
    head, table = merged.get_output_embeddings(), _embeddings(merged)
    if head is not None and table is not None and head.weight is not table.weight:
        if config.tie_word_embeddings and config.model_type in _SCALED_WHEN_TIED:
            head.weight *= config.d_model**-0.5
        merged.config.tie_word_embeddings = config.tie_word_embeddings = False
    if wanted is not None and not wanted.isnan().any():
        error = compare(_answer(merged, probe).numpy(), expect(wanted.numpy())).error
        if error is None or error > MAX_BOUND:
            raise unmergeable(adapter.repository.name, "once merged, it gives other outputs")
    _stage(merged, folder)


def _model_class(config: PretrainedConfig) -> Any:
    known = {
        name
        for names in architectures(installed_exporter())[config.model_type].classes.values()
        for name in names
    }
    for name in config.architectures or ():
        if (name in known or name.endswith("EncoderModel")) and hasattr(transformers, name):
            return getattr(transformers, name)
    return transformers.MODEL_MAPPING[type(config)]


def _fit(kind: Any, config: PretrainedConfig, tensors: Tensors) -> Tensors:
    """Give `config` the adapter's counts of labels and tokens, and its tensors `kind`'s names."""
    marked = deepcopy(config)
    marked.num_labels = _LABELS
    if hasattr(marked.get_text_config(), "vocab_size"):
        marked.get_text_config().vocab_size = _TOKENS
    with torch.device("meta"):
        outline = kind(marked)
    body = f"{outline.base_model_prefix}."
    children = {name for name, _ in outline.named_children()}
    if children.isdisjoint(key.partition(".")[0] for key in tensors):
        # It was trained on the body alone, and this class has a head; or the reverse.
        has_head = outline.base_model is not outline
        tensors = {body + k if has_head else k.removeprefix(body): v for k, v in tensors.items()}
    for name, weight in outline.named_parameters(remove_duplicate=False):
        tuned = tensors.get(name, tensors.get(name.replace(".weight", ".base_layer.weight")))
        if tuned is not None and weight.shape[:1] == (_TOKENS,):
            config.get_text_config().vocab_size = len(tuned)
        elif (
            tuned is not None and weight.shape[:1] == (_LABELS,) and len(tuned) != config.num_labels
        ):
            config.num_labels = len(tuned)  # This forgets their names.
    return tensors


def _embeddings(model: PreTrainedModel) -> Any:
    try:
        table = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    return table if isinstance(table, torch.nn.Embedding) else None


def _load(
    kind: Any, folder: Path, config: PretrainedConfig, head_from_embeddings: bool
) -> PreTrainedModel:
    """With NaN for every weight that the base lacks, so that no random one passes for trained."""
    model, loaded = kind.from_pretrained(
        folder,
        config=deepcopy(config),
        torch_dtype=torch.float32,
        weights_only=True,
        local_files_only=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    missing = set(loaded["missing_keys"])
    if head_from_embeddings and hasattr(model, "lm_head"):
        model.lm_head.weight.data = model.get_input_embeddings().weight.data.clone()
        missing.discard("lm_head.weight")
    misshapen = {key if isinstance(key, str) else key[0] for key in loaded["mismatched_keys"]}
    for weight, names in _names_by_weight(model).items():
        if names <= missing or names & misshapen:
            weight.fill_(torch.nan)
    return model.float().eval()


def _names_by_weight(model: torch.nn.Module) -> dict[Any, set[str]]:
    names = defaultdict(set)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[weight].add(name)
    return names


def _attach(adapter: Adapter, model: PreTrainedModel, tensors: Tensors) -> Any:
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[adapter.kind]
    known = {field.name for field in dataclasses.fields(kind)}
    if unknown := sorted(k for k, value in adapter.settings.items() if value and k not in known):
        cause = f"peft {peft.__version__} does not know its setting {unknown[0][:60]!r}"
        raise unmergeable(adapter.repository.name, cause)
    # Given a base's name, peft would look for it on the disk and on the Hub.
    settings = adapter.settings | {"base_model_name_or_path": None, "inference_mode": True}
    classes = architectures(installed_exporter())[model.config.model_type].classes
    if type(model).__name__ not in classes.get(adapter.task or "", ()):
        settings["task_type"] = None
    settings = {key: value for key, value in settings.items() if key in known - {"runtime_config"}}
    own = model.state_dict()
    tuned = peft.get_peft_model(model, kind(**settings)).eval()

    needed = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
    for key in sorted({key.removeprefix(_PREFIX) for key in needed} - tensors.keys()):
        # A head that the adapter does not hold is the base's.
        if key not in own:
            raise corrupt(f"{adapter.weights} in {adapter.repository.name} lacks {key}")
        tensors[key] = own[key]
    result = peft.set_peft_model_state_dict(tuned, {_PREFIX + k: v for k, v in tensors.items()})
    if unused := result.unexpected_keys:
        raise _misfit(adapter, f"there is no place for {unused[0].removeprefix(_PREFIX)}")
    return tuned


def _holds_the_change(model: torch.nn.Module) -> bool:
    """People upload a merged model and leave its adapter beside it. Projected on the adapter's
    change, merged weights give about 1 and a base's about 0."""
    overlap = size = variance = 0.0
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            change, weight = layer.get_delta_weight("default"), layer.get_base_layer().weight
            if change.shape == weight.shape and weight.isfinite().all():
                squares = float(change.square().sum())
                overlap, size = overlap + float((change * weight).sum()), size + squares
                variance += squares * float(weight.square().mean())
    return overlap > _CHANCE * variance**0.5 and 0.75 * size < overlap < 1.25 * size


def _untie_adapted_layers(model: torch.nn.Module) -> None:
    """A change to the embedding must not reach the head that shares its weight, or the reverse."""
    names = _names_by_weight(model)
    for layer in [each for each in model.modules() if isinstance(each, BaseTunerLayer)]:
        base = layer.get_base_layer()
        if len(names.get(getattr(base, "weight", None), ())) > 1:
            base.weight = torch.nn.Parameter(base.weight.clone(), requires_grad=False)


def _probe(model: PreTrainedModel) -> Tensors | None:
    """For a model that reads text, where weights are tied."""
    if model.main_input_name != "input_ids" or (table := _embeddings(model)) is None:
        return None
    ids = torch.randint(len(table.weight), (1, 8))
    if isinstance(end := model.config.eos_token_id, int) and end < len(table.weight):
        ids[0, -1] = end  # BART classifies from it.
    both = model.config.is_encoder_decoder and not type(model).__name__.endswith("EncoderModel")
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if both else {})


def _answer(model: PreTrainedModel, probe: Tensors | None) -> Any:
    try:
        return model(**probe)[0] if probe else None
    except (ValueError, TypeError, AttributeError):  # It needs more than text.
        return None


def _stage(model: PreTrainedModel, folder: Path) -> None:
    tensors, seen = {}, set()
    for name, tensor in model.state_dict().items():
        if not (tensor.is_floating_point() and tensor.isnan().any()):
            shared = tensor.data_ptr() in seen  # which safetensors refuses
            tensors[name] = (tensor.clone() if shared else tensor).contiguous()
            seen.add(tensor.data_ptr())
    for path in [path for pattern in _STAGED_WEIGHTS for path in folder.glob(pattern)]:
        path.unlink()  # A link: writing through it would change the source.
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _misfit(adapter: Adapter, cause: str) -> KilnError:
    return invalid_file(adapter.repository.name, CONFIG, f"does not fit the weights ({cause})")
