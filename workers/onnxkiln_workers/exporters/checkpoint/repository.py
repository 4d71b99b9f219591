"""Where a model's files come from: a Hub repository at one commit, or a folder."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from onnxkiln_workers.contract.cache_ledger import hold_if_cached
from onnxkiln_workers.contract.errors import ErrorCode, KilnError, first_line
from onnxkiln_workers.contract.settings import load_pipeline_settings


class SizeLimit:
    """Adds up the files that a job takes of a model. Other formats beside them do not count."""

    def __init__(self, model: str, size_of: Callable[[str], int]) -> None:
        self._model, self._size_of = model, size_of
        self._limit = load_pipeline_settings().max_model_bytes
        self._sizes: dict[str, int] = {}

    def __call__(self, files: Iterable[str]) -> None:
        added = {file: self._size_of(file) for file in files if file not in self._sizes}
        if (total := sum((self._sizes | added).values())) > self._limit:
            raise KilnError(
                ErrorCode.MODEL_TOO_LARGE,
                f"{self._model} has at least {total:,} bytes to load, and the limit is "
                f"{self._limit:,}. Choose a smaller model, or raise ONNXKILN_MAX_MODEL_BYTES.",
            )
        self._sizes |= added


@dataclass(frozen=True)
class Repository:
    name: str
    # Relative, with forward slashes. Nothing else is ever fetched, whatever a model's files name.
    files: frozenset[str]
    # A file's name -> where it lies on this machine, once it is there.
    locate: Callable[[str], Path]
    # Refuses files that would make the model too large, without fetching them.
    reserve: Callable[[Iterable[str]], None]
    commit: str | None = None
    pipeline_tag: str | None = None
    license: str | None = None

    def fetch(self, file: str) -> Path:
        if file not in self.files or not stays_inside(file):
            raise invalid_file(self.name, file, "is not one of its files")
        self.reserve([file])
        path = self.locate(file)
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

    def below(self, folder: str) -> Self:
        """The same repository, seen from one of its folders."""
        if folder in ("", "."):
            return self
        prefix = f"{folder.rstrip('/')}/"
        files = frozenset(f.removeprefix(prefix) for f in self.files if f.startswith(prefix))
        return replace(
            self,
            files=files,
            locate=lambda file: self.fetch(prefix + file),
            reserve=lambda inner: self.reserve(prefix + file for file in inner),
        )


def local_repository(folder: Path, name: str | None = None) -> Repository:
    if not folder.is_dir():
        raise KilnError(
            ErrorCode.MODEL_NOT_FOUND,
            f"{folder} is not a folder. Name the folder that holds the model's config.json.",
        )
    if not os.access(folder, os.R_OK | os.X_OK):
        raise KilnError(
            ErrorCode.INVALID_MODEL_FILE,
            f"The folder {folder.name} may not be read. Let the user that runs onnxkiln read it.",
        )
    hold_if_cached(folder)
    # No model keeps a file deeper than this, and a training run's folder can be huge.
    paths = [*folder.glob("*"), *folder.glob("[!.]*/*")]
    # A link that leads nowhere is listed, or a lost tokenizer would pass for no tokenizer.
    found = [path for path in paths if path.is_file() or (path.is_symlink() and not path.exists())]
    files = frozenset(path.relative_to(folder).as_posix() for path in found)
    name = name or folder.name
    limit = SizeLimit(name, lambda file: _size_on_disk(folder / file))
    return Repository(name, files, folder.joinpath, limit)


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
