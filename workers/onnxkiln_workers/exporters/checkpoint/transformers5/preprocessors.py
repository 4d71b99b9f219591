"""Translate a tokenizer's, a processor's and the generation config's files, in place."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from onnxkiln_workers.exporters.bundle.stored import read_config
from onnxkiln_workers.exporters.checkpoint.repository import write_json
from onnxkiln_workers.exporters.checkpoint.transformers5.config import saved_by_version_5

_GENERIC = "PreTrainedTokenizerFast"
# Leading and doubled spaces, case, accents and digits: what tokenizer classes disagree about.
_PROBES = ("Hello, wörld  123.", " a\nB")


def translate_preprocessors(folder: Path) -> None:
    """Files of version 4 stay as they are."""
    generation = read_config(folder / "generation_config.json")
    if saved_by_version_5(generation):
        # Null means the default. And version 4 would rebuild a config that came from the model's.
        generation.pop("_from_model_config", None)
        kept = {key: value for key, value in generation.items() if value is not None}
        write_json(folder / "generation_config.json", kept)
    _unnest_processor(folder)
    tokenizer = read_config(folder / "tokenizer_config.json")
    if (
        "backend" in tokenizer
        or tokenizer.get("tokenizer_class") == "TokenizersBackend"
        or isinstance(tokenizer.get("extra_special_tokens"), list)
    ):
        _translate_tokenizer(folder, tokenizer)


def _unnest_processor(folder: Path) -> None:
    processor = read_config(folder / "processor_config.json")
    nested = [processor.pop(key, None) for key in ("image_processor", "feature_extractor")]
    if settings := next(filter(None, nested), None):
        name = {key: processor[key] for key in ("processor_class",) if key in processor}
        write_json(folder / "preprocessor_config.json", settings | name)
        write_json(folder / "processor_config.json", processor)
    settings = read_config(folder / "preprocessor_config.json")
    if (kind := str(settings.get("image_processor_type"))).endswith("Pil"):
        settings["image_processor_type"] = kind.removesuffix("Pil")
        write_json(folder / "preprocessor_config.json", settings)


def _translate_tokenizer(folder: Path, settings: dict[str, Any]) -> None:
    for key in ("backend", "is_local", "local_files_only"):
        settings.pop(key, None)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    target = folder / "tokenizer_config.json"
    write_json(target, settings)
    if not (folder / "tokenizer.json").exists():
        return

    # tokenizer.json is the truth. Version 4's classes rebuild parts of it from settings that
    # version 5 no longer saves, so keep the class only if it leaves the token ids alone.
    truth = Tokenizer.from_file(str(folder / "tokenizer.json"))
    truth.no_padding()
    truth.no_truncation()
    added = read_config(folder / "tokenizer.json").get("added_tokens", [])
    settings.setdefault("added_tokens_decoder", {str(token.pop("id")): token for token in added})
    if settings.get("tokenizer_class") == "WhisperTokenizer":
        truth.model.save(str(folder))  # Its processor loads the slow class, which needs these.
    marks = truth.encode("a").special_tokens_mask or [0]
    explicit = {key: value for key, value in settings.items() if key != "add_prefix_space"}
    explicit |= {"add_bos_token": bool(marks[0]), "add_eos_token": bool(marks[-1])}
    for candidate in (settings, explicit):
        write_json(target, candidate)
        if _gives_the_ids_of(truth, folder):
            return
    inputs = {"model_input_names": ["input_ids", "attention_mask"]}
    write_json(target, inputs | settings | {"tokenizer_class": _GENERIC})


def _gives_the_ids_of(truth: Tokenizer, folder: Path) -> bool:
    with suppress(Exception):  # A class that cannot load the files fails in a way of its own.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return all(tokenizer(text).input_ids == truth.encode(text).ids for text in _PROBES)
    return False
