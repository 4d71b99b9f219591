"""`onnxkiln rewrite`: the graph passes on one file."""

import mmap
import os
import re
from pathlib import Path
from typing import Any

from onnxkiln.cli.failures import checking_usage
from onnxkiln.cli.output_folder import ignore_interruptions, real_path, staging_folder, writing_to
from onnxkiln.cli.progress import showing_progress
from onnxkiln.cli.results import print_report, raise_failure
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.orders import Failed, RewriteOrder
from onnxkiln_workers.contract.validation import validate
from onnxkiln_workers.jobs.worker.child import run_in_child

# A tensor's external data entry as protobuf writes it: the key, then the length of the value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")


def run_rewrite(
    source: Path, target: Path, fields: dict[str, Any], as_json: bool, verbose: bool
) -> None:
    # A link keeps its own name and folder: external data lies beside the link in a Hub cache.
    source, target = (real_path(path.parent) / path.name for path in (source, target))
    with checking_usage(), writing_to(target):
        order = validate(RewriteOrder, {"source": source, "target": target, **fields})
        _check_files(source, target)

    with staging_folder(target.parent) as staging:
        written = staging / "out"
        written.mkdir()
        order = order.model_copy(update={"target": written / target.name})
        with showing_progress() as emit:
            result = run_in_child(order, staging, emit, show_log=verbose)
        ignore_interruptions()
        if isinstance(result, Failed):
            raise_failure(result, as_json)
        _publish(written, source, target)
    print_report(result.report, target, as_json)


def _check_files(source: Path, target: Path) -> None:
    if not (os.path.isfile(source) and os.access(source, os.R_OK)):  # noqa: PTH113
        raise KilnError(
            ErrorCode.NOT_ONNX, f"{source} is not a file that can be read. Give an .onnx file."
        )
    if not target.exists():
        return
    if target.is_dir():
        raise _in_the_way(target, "is a folder")
    if target.samefile(source) or real_path(target) in _data_of(source):
        raise _in_the_way(target, "is the input or its data, which are never changed")
    if target.suffix != ".onnx":
        raise _in_the_way(target, "exists, and only an .onnx file is replaced")


def _publish(written: Path, source: Path, target: Path) -> None:
    data_files = [file for file in written.iterdir() if file.name != target.name]
    for place in (target.with_name(file.name) for file in data_files):
        # Existing external data may go only with the graph that it belongs to.
        if place.exists() and real_path(place) not in _data_of(target) - _data_of(source):
            raise _in_the_way(place, "belongs to another model, and the new weights need its name")
    target.parent.mkdir(parents=True, exist_ok=True)
    for file in (*data_files, written / target.name):
        file.replace(target.with_name(file.name))


def _data_of(graph: Path) -> set[Path]:
    """The files of external data that a graph names, found without loading it."""
    try:
        with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            spans = [(found.end(), found[1][0]) for found in _LOCATION.finditer(content)]
            names = {os.fsdecode(content[start : start + length]) for start, length in spans}
    except (FileNotFoundError, ValueError):  # An empty file cannot be mapped.
        return set()
    return {real_path(graph.parent / name) for name in names if "\0" not in name}


def _in_the_way(path: Path, why: str) -> KilnError:
    return KilnError(ErrorCode.OUTPUT_NOT_EMPTY, f"{path} {why}. Give -o the name of a new file.")
