"""Fetch what accompanies the weights: tokenizer, processor, licence."""

import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from onnxkiln_workers.contract.companions import OTHERS, SETTINGS, VOCABULARIES
from onnxkiln_workers.exporters.checkpoint.inspection import Inspection, choose_weights
from onnxkiln_workers.exporters.checkpoint.repository import Repository, license_of, write_json
from onnxkiln_workers.exporters.checkpoint.sentence_stack import WITH_WEIGHTS

CODE = "*.py"
# Settings whose value a tokenizer or processor would open. The paths belong to another machine.
_PATHS = (
    *("*_file", "*_files", "*_file_*", "*_path", "*_dir", "*_spm", "*_ckpt"),
    *("vocab", "init_inputs", "audio_tokenizer"),
)
_TOKENIZER = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_LICENCES = ("licen[cs]e*", "notice", "notice.*")
_NESTED = ("*_kwargs", "*_processor", "feature_extractor")


def stage_companions(repository: Repository, folder: Path, skipped: tuple[str, ...] = ()) -> None:
    for file in sorted(file for file in repository.files if not matches(file, skipped)):
        if matches(file, SETTINGS):
            kept = _without_paths(repository.read_json(file))
            write_json(folder / file, kept)
        elif matches(file, VOCABULARIES + OTHERS):
            (folder / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(repository.fetch(file), folder / file)


def stage_base_companions(base: Repository, adapter: Repository, folder: Path) -> None:
    """Those that the adapter's own do not replace. A tokenizer's files belong together."""
    skipped: tuple[str, ...] = ("sentence_*_config.json", "config_sentence_transformers.json")
    if any(matches(file, VOCABULARIES) for file in adapter.files):
        skipped += _TOKENIZER
    if "tokenizer_config.json" in adapter.files and "chat_template" in adapter.read_json(
        "tokenizer_config.json"
    ):
        skipped += ("chat_template.*",)  # The file would go before the setting.
    stage_companions(base, folder, skipped)
    for file in base.files & adapter.files:
        if matches(file, _LICENCES):
            (folder / file).rename(folder / f"base-{file}")


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) and matches(key, _NESTED) else value
        for key, value in settings.items()
        if not matches(key, _PATHS)
    }


def stage_code(repository: Repository, folder: Path) -> None:
    for file in (file for file in repository.files if matches(file, (CODE,))):
        shutil.copyfile(repository.fetch(file), folder / file)


def fetch_all(top: Repository, whole: Repository, found: Inspection, is_trusted: bool) -> None:
    """Every file that staging reads, for a process that has only the Hub's cache."""
    patterns = (*SETTINGS, *VOCABULARIES, *OTHERS, *[CODE] * is_trusted)
    for place in (found.repository, found.base):
        for file in sorted(file for file in place.files if matches(file, patterns)):
            place.fetch(file)
    for place in (top, whole, found.base):
        license_of(place)
    for file in found.weights.files:
        found.base.fetch(file)
    if adapter := found.adapter:
        adapter.repository.fetch(adapter.weights)
    for module in found.stack.modules if found.stack else ():
        if module.kind in WITH_WEIGHTS:
            place = whole.below(module.path)
            place.fetch(choose_weights(place).file)


def matches(file: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(file.lower(), p) and file.count("/") == p.count("/") for p in patterns)
