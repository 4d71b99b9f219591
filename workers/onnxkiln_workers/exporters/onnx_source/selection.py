"""Choose which of a repository's ONNX graphs a request means, and fetch them with their data."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import is_graph
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint.repository import Repository, stays_inside
from onnxkiln_workers.exporters.onnx_source.onnx_file import data_locations

# The graphs that make one model, by Optimum's names, in order of preference.
_LAYOUTS = (
    ("model",),
    ("encoder_model", "decoder_model_merged"),
    ("encoder_model", "decoder_model", "decoder_with_past_model"),
    ("encoder_model", "decoder_model"),
    ("decoder_model_merged",),
    ("decoder_model", "decoder_with_past_model"),
    ("decoder_model",),
)
# What follows the part names its variant: `_fp16`, `_q4`, `_qint8_avx512`.
_NAME = re.compile(
    r"(decoder_model_merged|(?:(?:encoder|decoder|decoder_with_past|text|vision)_)?model)"
    r"([_.-].*)?\.onnx"
)
_LISTED = 8


@dataclass(frozen=True)
class Selection:
    # A graph's name in the artifact -> its file in `folder`. An encoder comes first.
    graphs: dict[str, str]
    folder: Repository
    # Where the config, the tokenizer and the licence lie, if any belong to these graphs.
    companions: Repository | None

    def stored_bytes(self) -> int:
        """Before any download, so external data counts only under its usual names."""
        usual = tuple(self.graphs.values())
        data = tuple(f"{file}{end}" for file in usual for end in ("_data", ".data"))
        files = [f for f in self.folder.files if f in usual or f.startswith(data)]
        return self.folder.reserve(files)

    def fetch(self) -> dict[str, Path]:
        """Each graph on this machine, by its name in the artifact, with its data beside it."""
        paths = {name: self.folder.fetch(file) for name, file in self.graphs.items()}
        named = {name for path in paths.values() for name in data_locations(path)}
        for location in map(PurePosixPath, sorted(filter(stays_inside, named))):
            # Reading the graph explains a file that is missing or outside.
            if location.name in (folder := self.folder.below(str(location.parent))).files:
                folder.fetch(location.name)
        return paths


def graphs_in(repository: Repository) -> list[str]:
    return sorted(filter(is_graph, repository.files))


def select_graphs(repository: Repository, request: OptimizeRequest) -> Selection:
    """From the list of files alone: nothing is downloaded."""
    if file := repository.lone_file:
        # A config.json in a folder of assorted graphs may describe any of them, or none.
        belongs = _NAME.fullmatch(file) or graphs_in(repository) == [file]
        return Selection({_artifact_name(file): file}, repository, repository if belongs else None)
    inside = repository.below(request.subfolder)
    chosen = _named(inside, request.onnx_file) if request.onnx_file else _default(inside)
    path = PurePosixPath(inside.prefix, chosen)
    folder = companions = repository.below(str(path.parent))
    if path.parent.name == "onnx" and "config.json" not in folder.files:
        companions = repository.below(str(path.parent.parent))
    graphs = {_artifact_name(file): file for file in _with_its_parts(path.name, folder)}
    return Selection(graphs, folder, companions)


def _named(repository: Repository, onnx_file: str) -> str:
    for path in (PurePosixPath(onnx_file), PurePosixPath("onnx", onnx_file)):
        if path.name in repository.below(str(path.parent)).files:
            return str(path)
    graphs = graphs_in(repository)
    raise KilnError(
        ErrorCode.MODEL_NOT_FOUND,
        f"{repository.place} has no file {onnx_file[:200]!r}. "
        + (f"Its graphs are {_some(graphs)}." if graphs else "Leave --onnx-file (onnx_file) out."),
    )


def _default(repository: Repository) -> str:
    for folder in ("", "onnx/"):
        for layout in _LAYOUTS:
            if all(f"{folder}{part}.onnx" in repository.files for part in layout):
                return f"{folder}{layout[-1]}.onnx"
    graphs = graphs_in(repository)
    first = PurePosixPath(graphs[0])
    if len(_with_its_parts(first.name, repository.below(str(first.parent)))) == len(graphs):
        return graphs[0]
    raise KilnError(
        ErrorCode.INVALID_VALUE,
        f"{repository.place} has {len(graphs)} ONNX graphs and no plain model.onnx: "
        f"{_some(graphs)}. Choose one with --onnx-file (onnx_file in a request).",
    )


def _with_its_parts(file: str, folder: Repository) -> list[str]:
    """A decoder brings its encoder of the same variant, and an encoder its decoder."""
    if found := _NAME.fullmatch(file):
        for layout in _LAYOUTS:
            files = [f"{part}{found[2] or ''}.onnx" for part in layout]
            if file in files and folder.files.issuperset(files):
                return files
    return [file]


def _artifact_name(file: str) -> str:
    return f"{found[1]}.onnx" if (found := _NAME.fullmatch(file)) else "model.onnx"


def _some(files: list[str]) -> str:
    more = len(files) - _LISTED
    return ", ".join(files[:_LISTED]) + (f" and {more:,} more" if more > 0 else "")
