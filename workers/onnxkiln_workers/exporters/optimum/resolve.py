"""From a repository to a checked folder that transformers 4 reads rightly."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from onnxkiln_workers.contract.report import Base, Source
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint.inspection import Inspection, inspect_checkpoint
from onnxkiln_workers.exporters.checkpoint.loading import load_config, load_model, quiet
from onnxkiln_workers.exporters.checkpoint.module_files import stage_modules
from onnxkiln_workers.exporters.checkpoint.preprocessors import (
    load_preprocessors,
    stage_base_companions,
    stage_companions,
)
from onnxkiln_workers.exporters.checkpoint.repository import Repository, license_of
from onnxkiln_workers.exporters.checkpoint.sentence_head import load_sentence_head
from onnxkiln_workers.exporters.checkpoint.transformers5.config import (
    saved_by_version_5,
    settle_output_head,
)
from onnxkiln_workers.exporters.checkpoint.weights import stage_weights
from onnxkiln_workers.exporters.optimum.classes import caps_attention, model_class, needs_eager
from onnxkiln_workers.exporters.optimum.sentence_library import SentenceModel, library_note
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.progress import doing


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    # The small files, translated, and links to the weights.
    folder: Path
    # The files in `folder` that go into the artifact as they are.
    companions: list[Path]
    tokenizer: Any
    processor: Any
    notes: list[str]
    load: Callable[[], TorchModel]


@quiet()
def resolve(request: OptimizeRequest, repository: Repository, folder: Path) -> Checkpoint:
    top, whole = repository, repository.below(request.subfolder)
    found = inspect_checkpoint(whole, request)
    repository, settings, task = found.repository, found.settings, found.task
    name = repository.name
    folder.mkdir(parents=True)
    load_config(name, settings, folder)  # The tokenizer's loader reads it.

    adapter, stack, beside = found.adapter, found.stack, found.base is repository
    if not beside:
        stage_base_companions(found.base, repository, folder)
    stage_companions(repository, folder)
    tokenizer, processor, notes = load_preprocessors(name, folder)
    notes += found.notes
    head = None
    if stack:
        stage_modules(stack, folder)
    if stack and stack.has_sentence_head:
        head, head_notes = load_sentence_head(stack, folder)
        notes += head_notes
    if adapter:
        into = "the weights beside it" if beside else found.base.name
        at = f" at commit {found.base.commit}" if found.base.commit and not beside else ""
        notes.append(f"The {adapter.kind} adapter was merged into {into}{at}.")
    configs = {folder / "config.json", folder / "generation_config.json"}
    companions = sorted(p for p in folder.rglob("*") if p.is_file() and p not in configs)

    tensors = stage_weights(found.base, found.weights, folder)
    head_from_embeddings = settle_output_head(settings, tensors)
    config = load_config(name, settings, folder)
    notes += [library_note(stack, config)] if stack else []
    notes += _ensure_pad_token(config, task, tokenizer)
    if saved_by_version_5(settings):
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
        license=_joined(
            license_of(whole) or license_of(top), None if beside else license_of(found.base)
        ),
        adapter=adapter.kind if adapter else None,
        base=None if beside else _base(found),
    )

    @cache  # It replaces the staged weights.
    def merge() -> None:
        if adapter:
            doing("merging the adapter")
            # peft takes a second to import, which other models need not wait for.
            from onnxkiln_workers.exporters.checkpoint.adapter_merge import merge_adapter

            merge_adapter(adapter, folder, config, beside, head_from_embeddings)
            release_free_memory()

    @quiet()
    def load() -> TorchModel:
        merge()
        doing("loading the model")
        model = load_model(
            name,
            folder,
            config,
            task,
            model_class(config, task, embeds_sentences=stack is not None),
            head_from_embeddings=head_from_embeddings and not adapter,
            eager=eager,
        )
        if stack:
            config.to_json_file(folder / "config.json")  # The library loads this folder too.
            return SentenceModel(
                model, task, tokenizer, processor, head, stack=stack, folder=folder
            )
        return TorchModel(model, task, tokenizer, processor, head)

    return Checkpoint(source, folder, companions, tokenizer, processor, notes, load)


def _base(found: Inspection) -> Base:
    pin = found.repository.pins.base
    return Base(
        model_id=found.base.name, revision=pin.revision if pin else None, commit=found.base.commit
    )


def _joined(*licenses: str | None) -> str | None:
    names = (name for stated in licenses if stated for name in stated.split(", "))
    return ", ".join(dict.fromkeys(names)) or None


def _ensure_pad_token(config: PretrainedConfig, task: str, tokenizer: Any) -> list[str]:
    """A decoder classifies from each row's last real token, which it finds by the pad token."""
    if task != "text-classification" or config.pad_token_id is not None:
        return []
    candidates = getattr(tokenizer, "pad_token_id", None), config.eos_token_id
    config.pad_token_id = next((token for token in candidates if isinstance(token, int)), None)
    if config.pad_token_id is None:
        return []
    return [f"The config names no pad token; batches must be padded with {config.pad_token_id}."]
