"""The resolve stage: from a model's name to a checked folder that transformers 4 reads rightly.

Whatever the config alone can show is refused before any weights are downloaded.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load
from transformers import PretrainedConfig

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.contract.report import Source
from onnxkiln_workers.contract.request import OptimizeRequest, check_logits
from onnxkiln_workers.exporters.checkpoint import sentence_modules, transformers5
from onnxkiln_workers.exporters.checkpoint.architectures import (
    FEATURES,
    check_architecture,
    encoder_alone_config,
)
from onnxkiln_workers.exporters.checkpoint.loading import (
    caps_attention,
    load_config,
    load_model,
    needs_eager,
)
from onnxkiln_workers.exporters.checkpoint.preprocessors import load_preprocessors, stage_companions
from onnxkiln_workers.exporters.checkpoint.quiet import quiet
from onnxkiln_workers.exporters.checkpoint.repository import (
    Repository,
    invalid_file,
)
from onnxkiln_workers.exporters.checkpoint.sentence_head import SentenceHead
from onnxkiln_workers.exporters.checkpoint.task_choice import choose_task
from onnxkiln_workers.exporters.checkpoint.weights import choose_weights, stage_weights
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    # The small files, translated, and links to the weights.
    folder: Path
    # The files in `folder` that go into the artifact as they are.
    companions: list[Path]
    config: PretrainedConfig
    tokenizer: Any
    processor: Any
    sentence_head: SentenceHead | None
    head_from_embeddings: bool
    eager: bool
    notes: list[str]

    @quiet()
    def load(self) -> TorchModel:
        model = load_model(
            self.source.model_id,
            self.folder,
            self.config,
            self.source.task,
            embeds_sentences=self.sentence_head is not None,
            head_from_embeddings=self.head_from_embeddings,
            eager=self.eager,
        )
        return TorchModel(
            model,
            self.source.task,
            self.tokenizer,
            self.processor,
            self.sentence_head,
            onnx_config=encoder_alone_config(model),
        )


@quiet()
def resolve(request: OptimizeRequest, repository: Repository, folder: Path) -> Checkpoint:
    top, whole = repository, repository.below(request.subfolder)
    modules = sentence_modules.read_modules(whole)
    embeds = sentence_modules.embeds_sentences(modules)
    # Early sentence-transformers models keep their encoder in a folder of its own.
    repository = whole.below(modules[0].path) if modules else whole
    name = repository.name

    settings = _read_config(repository)
    check_architecture(name, settings)
    try:
        settings = transformers5.translate_config(settings)
    except (AttributeError, KeyError, TypeError) as error:  # a setting of the wrong type
        raise invalid_file(name, "config.json", f"is not valid ({first_line(error)})") from error
    folder.mkdir(parents=True)
    full = settings | {"is_encoder_decoder": load_config(name, settings, folder).is_encoder_decoder}
    task = choose_task(repository, full, request.task, embeds)
    check_logits(request.logits, task)
    weights = choose_weights(repository)

    stage_companions(repository, folder)
    tokenizer, processor, notes = load_preprocessors(name, folder)
    head = None
    if embeds and task == FEATURES:
        head, head_notes = sentence_modules.stage_sentence_head(whole, modules, folder)
        notes += head_notes
    elif len(modules) > 1:
        notes.append("The modules that follow the encoder in modules.json are not exported.")
    configs = {folder / "config.json", folder / "generation_config.json"}
    companions = sorted(p for p in folder.rglob("*") if p.is_file() and p not in configs)

    tensors = stage_weights(repository, weights, folder)
    head_from_embeddings = transformers5.settle_output_head(settings, tensors)
    config = load_config(name, settings, folder)
    notes += _ensure_pad_token(config, task, tokenizer)
    if transformers5.saved_by_version_5(settings):
        notes.append("The checkpoint was saved by transformers 5, and translated for version 4.")
    eager = needs_eager(config, settings)
    if caps_attention(config) and not eager:
        notes.append(
            "Attention scores are not soft-capped, as in transformers 4's default, SDPA. For the "
            'cap, add "attn_implementation": "eager" to config.json.'
        )
    if settings.get("auto_map"):
        notes.append("The repository's own code was not run; transformers' class was used.")
    source = Source(
        model_id=name,
        commit=repository.commit,
        task=task,
        model_type=config.model_type,
        license=_license(whole) or _license(top),
    )
    return Checkpoint(
        source,
        folder,
        companions,
        config,
        tokenizer,
        processor,
        head,
        head_from_embeddings,
        eager,
        notes,
    )


def _read_config(repository: Repository) -> dict[str, Any]:
    if "config.json" in repository.files:
        return repository.read_json("config.json")
    if "model_index.json" in repository.files:
        fault = "is a diffusers pipeline. Name a transformers model."
    elif inner := sorted(f for f in repository.files if f.endswith("/config.json")):
        fault = f"has no config.json at its top, but has {inner[0]}. Name a folder like that one."
    else:
        choose_weights(repository)  # Where it has none either, that error says more.
        fault = "has no config.json. Name a transformers model saved with save_pretrained."
    raise KilnError(ErrorCode.UNSUPPORTED_ARCHITECTURE, f"{repository.name} {fault}")


def _ensure_pad_token(config: PretrainedConfig, task: str, tokenizer: Any) -> list[str]:
    """A decoder classifies from each row's last real token, which it finds by the pad token."""
    if task != "text-classification" or config.pad_token_id is not None:
        return []
    candidates = getattr(tokenizer, "pad_token_id", None), config.eos_token_id
    config.pad_token_id = next((token for token in candidates if isinstance(token, int)), None)
    if config.pad_token_id is None:
        return []
    return [f"The config names no pad token; batches must be padded with {config.pad_token_id}."]


def _license(repository: Repository) -> str | None:
    if repository.license or "README.md" not in repository.files:
        return repository.license
    with suppress(KilnError, ValueError, yaml.YAMLError):  # A broken card must not fail the job.
        stated = (metadata_load(repository.fetch("README.md")) or {}).get("license")
        names = stated if isinstance(stated, list) else [stated]
        return ", ".join(name for name in names if isinstance(name, str)) or None
    return None
