"""What a report says about the libraries and files behind it. Imports no model library."""

import hashlib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from onnxkiln_workers.contract.graphs import GraphReport, Provider
from onnxkiln_workers.contract.report import FileEntry, Requirements
from onnxkiln_workers.passes.tokens.padding import ZEROED

# The oldest release that has every operator the passes emit; CI loads tiny artifacts in it.
MIN_ONNXRUNTIME = "1.30"

GRAPH_LIBRARIES = ("onnxkiln", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu")
EXPORT_LIBRARIES = ("torch", "transformers", "optimum", "optimum-onnx")


def library_versions(names: Iterable[str] = GRAPH_LIBRARIES) -> dict[str, str]:
    versions = {}
    for name in names:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def requirements(graphs: Iterable[GraphReport], provider: Provider) -> Requirements:
    opsets: dict[str, int] = {}
    for graph in graphs:
        for domain, version in graph.opsets.items():
            opsets[domain] = max(version, opsets.get(domain, 0))
    return Requirements(provider=provider, opsets=opsets, min_onnxruntime=MIN_ONNXRUNTIME)


def caveats(graphs: Iterable[GraphReport], last_logits: bool = False) -> list[str]:
    """How these graphs' outputs differ from the export's."""
    notes = []
    if any(ZEROED in each.changes for g in graphs for each in g.passes):
        notes.append(
            "Padded tokens are not computed. Outputs at padded positions other than the first "
            "are zero, so mask them before an argmax over positions."
        )
    if last_logits:
        notes.append(
            "`logits` holds the last token alone, (batch, 1, vocabulary), so pad on the left. "
            "The benchmark's baseline computes all tokens' logits."
        )
    return notes


def file_entry(path: Path, root: Path) -> FileEntry:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    name = path.relative_to(root).as_posix()
    return FileEntry(path=name, size_bytes=path.stat().st_size, sha256=digest)
