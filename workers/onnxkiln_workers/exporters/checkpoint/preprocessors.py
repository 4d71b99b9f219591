"""Load a staged checkpoint's tokenizer and processor."""

from pathlib import Path
from typing import Any

import transformers

from onnxkiln_workers.contract.companions import VOCABULARIES
from onnxkiln_workers.contract.errors import KilnError, first_line
from onnxkiln_workers.exporters.checkpoint.architectures import installed_exporter
from onnxkiln_workers.exporters.checkpoint.companions import matches
from onnxkiln_workers.exporters.checkpoint.repository import invalid_file
from onnxkiln_workers.exporters.checkpoint.transformers5.preprocessors import (
    translate_preprocessors,
)


def load_preprocessors(
    name: str, folder: Path, runs_code: bool = False
) -> tuple[Any, Any, list[str]]:
    """The tokenizer and the processor, each None where the model has none, and notes."""
    try:
        if installed_exporter() == "optimum":
            translate_preprocessors(folder)
        tokenizer, notes = _tokenizer(folder, runs_code)
        try:
            return tokenizer, _processor(folder, runs_code), notes
        except ImportError as error:
            untried = f"The processor is packaged but could not be tried ({first_line(error)})."
            return tokenizer, None, [*notes, untried]
    except (KilnError, MemoryError):
        raise
    except Exception as error:
        cause = first_line(error).replace(str(folder), name)
        raise invalid_file(
            name, "a tokenizer or processor file", f"is unusable ({cause})"
        ) from error


def _tokenizer(folder: Path, runs_code: bool) -> tuple[Any, list[str]]:
    has_vocabulary = any(matches(path.name, VOCABULARIES) for path in folder.iterdir())
    if not has_vocabulary and not (folder / "tokenizer_config.json").exists():
        return None, []
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=runs_code), []
    except ImportError as error:
        return None, [f"The tokenizer is packaged but could not be tried ({first_line(error)})."]
    except Exception:
        if has_vocabulary:
            raise
        return None, ["The model has a tokenizer config but no vocabulary."]


def _processor(folder: Path, runs_code: bool) -> Any:
    if not any((folder / f"{kind}_config.json").exists() for kind in ("preprocessor", "processor")):
        return None
    # A full processor can fail for want of a tokenizer, or of a language model for CTC decoding.
    failure: Exception = ValueError("no processor class fits it")
    for loader in ("AutoProcessor", "AutoImageProcessor", "AutoFeatureExtractor"):
        try:
            found = getattr(transformers, loader).from_pretrained(
                folder, trust_remote_code=runs_code
            )
        except Exception as error:
            failure = failure if isinstance(failure, ImportError) else error
            continue
        if not isinstance(found, transformers.PreTrainedTokenizerBase):
            return found
    if isinstance(failure, ImportError) or (folder / "preprocessor_config.json").exists():
        raise failure
    return None
