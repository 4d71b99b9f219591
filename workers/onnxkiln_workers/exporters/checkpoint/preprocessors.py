"""Fetch and load what accompanies the weights: tokenizer, processor, licence."""

import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import transformers

from onnxkiln_workers.contract.companions import OTHERS, SETTINGS, VOCABULARIES
from onnxkiln_workers.contract.errors import KilnError, first_line
from onnxkiln_workers.exporters.checkpoint.architectures import check_preprocessor_class
from onnxkiln_workers.exporters.checkpoint.repository import Repository, invalid_file, write_json
from onnxkiln_workers.exporters.checkpoint.transformers5.preprocessors import (
    translate_preprocessors,
)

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
    for file in sorted(file for file in repository.files if not _matches(file, skipped)):
        if _matches(file, SETTINGS):
            kept = _without_paths(repository.read_json(file))
            check_preprocessor_class(repository.name, kept)
            write_json(folder / file, kept)
        elif _matches(file, VOCABULARIES + OTHERS):
            (folder / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(repository.fetch(file), folder / file)


def stage_base_companions(base: Repository, adapter: Repository, folder: Path) -> None:
    """Those that the adapter's own do not replace. A tokenizer's files belong together."""
    skipped: tuple[str, ...] = ("sentence_*_config.json", "config_sentence_transformers.json")
    if any(_matches(file, VOCABULARIES) for file in adapter.files):
        skipped += _TOKENIZER
    if "tokenizer_config.json" in adapter.files and "chat_template" in adapter.read_json(
        "tokenizer_config.json"
    ):
        skipped += ("chat_template.*",)  # The file would go before the setting.
    stage_companions(base, folder, skipped)
    for file in base.files & adapter.files:
        if _matches(file, _LICENCES):
            (folder / file).rename(folder / f"base-{file}")


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) and _matches(key, _NESTED) else value
        for key, value in settings.items()
        if not _matches(key, _PATHS)
    }


def load_preprocessors(name: str, folder: Path) -> tuple[Any, Any, list[str]]:
    """The tokenizer and the processor, each None where the model has none, and notes."""
    try:
        translate_preprocessors(folder)
        tokenizer, notes = _tokenizer(folder)
        return tokenizer, _processor(folder), notes
    except (KilnError, MemoryError):
        raise
    except Exception as error:
        cause = first_line(error).replace(str(folder), name)
        raise invalid_file(
            name, "a tokenizer or processor file", f"is unusable ({cause})"
        ) from error


def _tokenizer(folder: Path) -> tuple[Any, list[str]]:
    has_vocabulary = any(_matches(path.name, VOCABULARIES) for path in folder.iterdir())
    if not has_vocabulary and not (folder / "tokenizer_config.json").exists():
        return None, []
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False), []
    except ImportError as error:
        return None, [f"The tokenizer is packaged but could not be tried ({first_line(error)})."]
    except Exception:
        if has_vocabulary:
            raise
        return None, ["The model has a tokenizer config but no vocabulary."]


def _processor(folder: Path) -> Any:
    if not (folder / "preprocessor_config.json").exists():
        return None
    # A full processor can fail for want of a tokenizer, or of a language model for CTC decoding.
    failure: Exception = ValueError("no processor class fits it")
    for loader in ("AutoProcessor", "AutoImageProcessor", "AutoFeatureExtractor"):
        try:
            found = getattr(transformers, loader).from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            failure = error
            continue
        if not isinstance(found, transformers.PreTrainedTokenizerBase):
            return found
    raise failure


def _matches(file: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(file.lower(), p) and file.count("/") == p.count("/") for p in patterns)
