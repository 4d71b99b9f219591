"""Where a model's files come from: a Hub repository at one commit, or a folder."""

import json
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, Self

import yaml
from huggingface_hub import metadata_load

from onnxkiln_workers.contract.cache_ledger import hold_if_cached
from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.contract.settings import load_pipeline_settings
from onnxkiln_workers.exporters.bundle.orders import BasePin, HubEntry, Pins
from onnxkiln_workers.exporters.checkpoint.architectures import MISFIT

# They tell where the model lay and how it was loaded, which says nothing about the artifact.
_LOCAL_KEYS = {"_name_or_path", "name_or_path", "_attn_implementation_autoset", "auto_map", MISFIT}


class SizeLimit:
    """Adds up the files that a job takes of a model. Other formats beside them do not count."""

    def __init__(self, model: str, size_of: Callable[[str], int]) -> None:
        self._model, self._size_of = model, size_of
        self._limit = load_pipeline_settings().max_model_bytes
        self._sizes: dict[str, int] = {}

    def add(self, files: Collection[str]) -> int:
        added = {file: self._size_of(file) for file in files if file not in self._sizes}
        if (total := sum((self._sizes | added).values())) > self._limit:
            raise KilnError(
                ErrorCode.MODEL_TOO_LARGE,
                f"{self._model} has at least {total:,} bytes to load, and the limit is "
                f"{self._limit:,}. Choose a smaller model, or raise ONNXKILN_MAX_MODEL_BYTES.",
            )
        self._sizes |= added
        return sum(self._sizes[file] for file in files)


class Bases(Protocol):
    pin: BasePin | None

    def open(self, adapter: str, named: str, revision: str | None) -> "Repository": ...


@dataclass(frozen=True)
class Repository:
    name: str
    # A prefix -> the files that begin with it. All three take paths from the repository's top.
    listing: Callable[[str], Iterable[str]]
    # A file -> where it lies on this machine, once it is there.
    locate: Callable[[str], Path]
    limit: SizeLimit
    commit: str | None = None
    pipeline_tag: str | None = None
    license: str | None = None
    hub_entry: HubEntry | None = None
    # Opens the base that an adapter in it names.
    bases: Bases | None = None
    # The file that the request named, where it named no folder.
    lone_file: str | None = None
    # The folder from which it is seen: empty, or ending in a slash.
    prefix: str = ""

    @cached_property
    def files(self) -> frozenset[str]:
        """With forward slashes. Nothing else is ever fetched, whatever a model's files name."""
        return frozenset(file.removeprefix(self.prefix) for file in self.listing(self.prefix))

    @property
    def place(self) -> str:
        return f"{self.name}/{self.prefix}".removesuffix("/")

    @property
    def pins(self) -> Pins:
        return Pins(self.hub_entry, self.bases.pin if self.bases else None)

    def reserve(self, files: Iterable[str]) -> int:
        """Their size in bytes. Refuses them, unfetched, if they make the model too large."""
        return self.limit.add({self.prefix + file for file in files})

    def fetch(self, file: str) -> Path:
        if file not in self.files or not stays_inside(file):
            raise invalid_file(self.name, file, "is not one of its files")
        self.reserve([file])
        path = self.locate(self.prefix + file)
        if not path.exists():
            raise KilnError(
                ErrorCode.INVALID_MODEL_FILE,
                f"In {self.name}, {file} is a link that leads nowhere. A folder from the Hub's "
                "cache holds only links: copy it with `cp -L`.",
            )
        if not os.access(path, os.R_OK):
            raise KilnError(
                ErrorCode.INVALID_MODEL_FILE,
                f"In {self.name}, {file} may not be read. Let the user that runs onnxkiln read it.",
            )
        return path

    def read_json(self, file: str, kind: type = dict) -> Any:
        try:
            content = json.loads(self.fetch(file).read_bytes())
        except (ValueError, RecursionError) as error:
            raise invalid_file(self.name, file, f"is not JSON ({first_line(error)})") from error
        if not isinstance(content, kind):
            raise invalid_file(self.name, file, f"does not hold a JSON {kind.__name__}")
        return content

    def below(self, folder: str | None) -> Self:
        """The same repository, seen from one of its folders."""
        if not folder or not (parts := PurePosixPath(folder).parts):
            return self
        if not stays_inside(folder):
            raise KilnError(
                ErrorCode.INVALID_VALUE,
                f"{folder[:200]!r} leads out of {self.name}. Give a path from its top, with "
                "forward slashes and no '..'.",
            )
        return replace(self, prefix=f"{self.prefix}{'/'.join(parts)}/")


def local_repository(path: Path, name: str | None = None) -> Repository:
    """A lone file's repository is its folder, under the file's name."""
    lone_file = path.name if os.path.isfile(path) else None  # noqa: PTH113  (never raises)
    folder = path.parent if lone_file else path
    if not os.path.isdir(folder):  # noqa: PTH112
        raise KilnError(
            ErrorCode.MODEL_NOT_FOUND,
            f"{path} is not a folder or a file. Name the folder that holds the model's "
            "config.json, or an .onnx file.",
        )
    if not os.access(folder, os.R_OK | os.X_OK):
        raise KilnError(
            ErrorCode.INVALID_MODEL_FILE,
            f"The folder {folder.name} may not be read. Let the user that runs onnxkiln read it.",
        )
    hold_if_cached(folder)
    name = name or path.name
    limit = SizeLimit(name, lambda file: _size_on_disk(folder / file))
    return Repository(name, partial(_list, folder), folder.joinpath, limit, lone_file=lone_file)


def _list(top: Path, prefix: str) -> list[str]:
    if not os.path.isdir(folder := top / prefix):  # noqa: PTH112
        return []
    # No model keeps a file deeper than this, and a training run's folder can be huge.
    paths = [*folder.glob("*"), *folder.glob("[!.]*/*")]
    # A link that leads nowhere is listed, or a lost tokenizer would pass for no tokenizer.
    found = [p for p in paths if os.path.isfile(p) or not os.path.exists(p)]  # noqa: PTH110, PTH113
    return [path.relative_to(top).as_posix() for path in found]


def _size_on_disk(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # `fetch` explains a broken link.


def stays_inside(file: str) -> bool:
    path = PurePosixPath(file)
    return not path.is_absolute() and ".." not in path.parts and "\\" not in file


def invalid_file(model: str, file: str, fault: str) -> KilnError:
    return KilnError(
        ErrorCode.INVALID_MODEL_FILE,
        f"In {model}, {file} {fault}. Repair that file, or save the model again with "
        "save_pretrained.",
    )


def corrupt(fault: str, advice: str = "Copy, upload or save the model again.") -> KilnError:
    return KilnError(ErrorCode.CORRUPT_WEIGHTS, f"{fault}. {advice}")


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(_portable(content), indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def _portable(content: Any) -> Any:
    if isinstance(content, dict):
        return {k: _portable(v) for k, v in content.items() if k not in _LOCAL_KEYS}
    return content


def license_of(repository: Repository) -> str | None:
    if repository.license or "README.md" not in repository.files:
        return repository.license
    with suppress(KilnError, ValueError, yaml.YAMLError):  # A broken card must not fail the job.
        stated = (metadata_load(repository.fetch("README.md")) or {}).get("license")
        names = stated if isinstance(stated, list) else [stated]
        return ", ".join(name for name in names if isinstance(name, str)) or None
    return None
