"""From a repository to a checked folder that the installed transformers reads rightly."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig, PreTrainedModel

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.report import Base, Source
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint.architectures import (
    MISFIT,
    installed_exporter,
    needs_remote_code,
    own_classes,
)
from onnxkiln_workers.exporters.checkpoint.companions import (
    CODE,
    stage_base_companions,
    stage_code,
    stage_companions,
)
from onnxkiln_workers.exporters.checkpoint.inspection import Inspection, inspect_checkpoint
from onnxkiln_workers.exporters.checkpoint.loading import load_config, load_model, save_configs
from onnxkiln_workers.exporters.checkpoint.module_files import stage_modules
from onnxkiln_workers.exporters.checkpoint.preprocessors import load_preprocessors
from onnxkiln_workers.exporters.checkpoint.repository import Repository, license_of
from onnxkiln_workers.exporters.checkpoint.sentence_head import load_sentence_head
from onnxkiln_workers.exporters.checkpoint.transformers5.config import settle_output_head
from onnxkiln_workers.exporters.checkpoint.weights import stage_weights
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.progress import doing

_MISFITS = (ErrorCode.CORRUPT_WEIGHTS, ErrorCode.MISSING_HEAD)


@dataclass
class Staged:
    found: Inspection
    source: Source
    # The small files, translated, and links to the weights.
    folder: Path
    # The files in `folder` that go into the artifact as they are.
    companions: list[Path]
    config: PretrainedConfig
    tokenizer: Any
    processor: Any
    sentence_head: Any
    notes: list[str]
    head_from_embeddings: bool
    is_merged: bool = False

    def load_as(self, model_class: Any, eager: bool) -> PreTrainedModel:
        adapter = self.found.adapter
        if adapter and not self.is_merged:  # It replaces the staged weights.
            doing("merging the adapter")
            # peft takes a second to import, which other models need not wait for.
            from onnxkiln_workers.exporters.checkpoint.adapter_merge import merge_adapter

            beside = self.source.base is None
            merge_adapter(adapter, self.folder, self.config, beside, self.head_from_embeddings)
            self.is_merged = True
            release_free_memory()
        doing("loading the model")
        name, settings = self.source.model_id, self.found.settings
        try:
            model = load_model(
                *(name, self.folder, self.config, self.source.task, model_class),
                head_from_embeddings=self.head_from_embeddings and not adapter,
                eager=eager,
            )
        except KilnError as error:
            is_offered = self.source.task in own_classes(settings | {MISFIT: True}, "traced")
            if error.code in _MISFITS and is_offered and not self.found.runs_code:
                what = f"its weights do not fit transformers' {self.config.model_type}"
                raise needs_remote_code(name, what) from error
            raise
        # sentence-transformers loads this folder too.
        if self.found.stack and not self.found.runs_code:
            self.config.to_json_file(self.folder / "config.json")
        return model

    def write_files(self, model: PreTrainedModel, folder: Path) -> None:
        """Those that travel with the graphs."""
        folder.mkdir()
        save_configs(model, folder)
        for path in self.companions:
            target = folder / path.relative_to(self.folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def stage(
    request: OptimizeRequest, repository: Repository, folder: Path, misfit: bool = False
) -> Staged:
    """With `misfit`, the class is the repository's own even where transformers has one."""
    top, whole, exporter = repository, repository.below(request.subfolder), installed_exporter()
    found = inspect_checkpoint(whole, request, exporter, misfit)
    repository, settings, task = found.repository, found.settings, found.task
    name = repository.name
    folder.mkdir(parents=True)
    if found.runs_code:
        stage_code(repository, folder)
    load_config(name, settings, folder, found.runs_code)  # The tokenizer's loader reads it.

    adapter, stack, beside = found.adapter, found.stack, found.base is repository
    if not beside:
        stage_base_companions(found.base, repository, folder)
    stage_companions(repository, folder)
    tokenizer, processor, notes = _preprocessors(found, folder)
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
    left_out = {folder / "config.json", folder / "generation_config.json", *folder.glob(CODE)}
    companions = sorted(p for p in folder.rglob("*") if p.is_file() and p not in left_out)

    tensors = stage_weights(found.base, found.weights, folder)
    head_from_embeddings = exporter == "optimum" and settle_output_head(settings, tensors)
    config = load_config(name, settings, folder, found.runs_code)
    notes += _ensure_pad_token(config, task, tokenizer)
    if found.runs_code:
        notes.append("The repository's own code was run. It is no part of the artifact.")
    elif settings.get("auto_map"):
        notes.append("The repository's own code was not run; transformers' class was used.")
    source = Source(
        model_id=name,
        commit=repository.commit,
        task=task,
        model_type=config.model_type,
        license=_joined(
            license_of(whole) or license_of(top), None if beside else license_of(found.base)
        ),
        exporter=exporter,
        adapter=adapter.kind if adapter else None,
        base=None if beside else _base(found),
    )
    return Staged(
        *(found, source, folder, companions, config),
        *(tokenizer, processor, head, notes, head_from_embeddings),
    )


def _preprocessors(found: Inspection, folder: Path) -> tuple[Any, Any, list[str]]:
    if not found.own_preprocessor:
        return load_preprocessors(found.repository.name, folder, found.runs_code)
    # From the packaged files, transformers would load another class in its place.
    note = (
        f"{found.own_preprocessor} is the repository's own code, which the artifact lacks, and was "
        "not tried. Load it from the source."
    )
    return None, None, [note]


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
    config = config.get_text_config()
    if task != "text-classification" or getattr(config, "pad_token_id", None) is not None:
        return []
    candidates = getattr(tokenizer, "pad_token_id", None), getattr(config, "eos_token_id", None)
    config.pad_token_id = next((token for token in candidates if isinstance(token, int)), None)
    if config.pad_token_id is None:
        return []
    return [f"The config names no pad token; batches must be padded with {config.pad_token_id}."]
