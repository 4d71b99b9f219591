"""Recognise the work of transformers 5, and refuse what cannot be translated."""

from importlib import resources
from typing import Any

from onnxkiln_workers.contract.errors import ErrorCode, KilnError


def saved_by_version_5(settings: dict[str, Any]) -> bool:
    major = str(settings.get("transformers_version")).partition(".")[0]
    return major.isdecimal() and int(major) >= 5


def only_in_version_5(model_type: str) -> bool:
    """Some such models were saved from a development branch that still called itself 4.57."""
    listed = resources.files(__package__).joinpath("new_architectures.txt").read_text()
    return model_type in (word for line in listed.splitlines()[1:] for word in line.split())


def untranslatable(setting: str, value: Any) -> KilnError:
    return KilnError(
        ErrorCode.UNTRANSLATABLE_SETTING,
        f"The checkpoint was saved by transformers 5 with {setting} = {str(value)[:120]}, which "
        "transformers 4 cannot express; exports run under 4.49 to 4.57. Use a checkpoint without "
        "that setting, or export this one yourself and run `onnxkiln rewrite` on the result.",
    )
