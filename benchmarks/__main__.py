"""Build every contender, time them with nothing else running, and rewrite docs/speed.md."""

import argparse
import json
import shutil
import sys
import tempfile
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

from benchmarks import page
from benchmarks.contenders import OURS, PLAIN, entrants
from benchmarks.measure import measure
from benchmarks.table import CPU, CUDA, JOB_MODELS, Row, matching, rows_for
from benchmarks.workshop import Failure, Workshop
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.pipeline.runtime.machine import (
    EXPORT_LIBRARIES,
    describe_machine,
    library_versions,
)
from onnxkiln_workers.pipeline.runtime.sessions import require_provider

STEPS = ("build", "time", "cost")


def build(workshop: Workshop, rows: list[Row]) -> None:
    """Everything that a busy machine cannot spoil: the files, and their accuracy."""
    entries = {
        (contender, workshop.folder(contender, row)): row
        for row in rows
        for contender in entrants(row, workshop.provider)
    }
    for (contender, folder), row in entries.items():
        try:
            if contender.builder and not workshop.is_built(contender, row):
                print(f"Building {folder}", flush=True)
            workshop.build(contender, row)
            if row.precision != "fp32" and contender is not PLAIN:
                print(row.title, contender.name, workshop.accuracy(contender, row), flush=True)
        except Failure as failure:
            if contender is PLAIN:
                raise
            print(failure, flush=True)


def time_rows(workshop: Workshop, rows: list[Row]) -> None:
    for row in rows:
        for contender in entrants(row, workshop.provider):
            if not (workshop.is_built(contender, row) or workshop.has_failed(contender, row)):
                raise Failure(f"{contender.name} is not built for {row.title}; run the build step.")
    for _, group in groupby(rows, lambda row: (row.model, row.precision, row.graph(merged=True))):
        sharing = list(group)
        found, first = measure(workshop, sharing), sharing[0]
        _store(workshop, "rows", found)
        _store(workshop, "machine", dict.fromkeys(found, _machine(workshop.provider)))
        if first.precision == "fp32" and workshop.is_built(OURS, first):
            folder = workshop.folder(OURS, first)
            size = sum(path.stat().st_size for path in folder.glob("*.onnx*"))
            share = size / int((folder / "parameter_bytes").read_text())
            _store(workshop, "size", {first.model.name: share})
        for title, cells in found.items():
            brief = {
                k: round(v["value"], 2) if isinstance(v, dict) else v for k, v in cells.items()
            }
            print(title, brief, flush=True)


def time_jobs(workshop: Workshop, rows: list[Row]) -> None:
    """Export once more on both sides: the kept builds may come from a busy machine."""
    for row in {
        r.model: r for r in rows if r.precision == "fp32" and r.model in JOB_MODELS
    }.values():
        with tempfile.TemporaryDirectory(dir=workshop.root) as scratch:
            folder = Path(scratch, "build")
            cost = {each.name: workshop.build_into(folder, each, row) for each in (PLAIN, OURS)}
        _store(workshop, "cost", {row.model.name: cost})
        print(row.model.name, cost, flush=True)


def _results(workshop: Workshop) -> tuple[Path, dict]:
    path = workshop.root / f"results-{workshop.provider}.json"
    empty = {part: {} for part in ("rows", "machine", "size", "cost")}
    return path, json.loads(path.read_text()) if path.exists() else empty


def _store(workshop: Workshop, part: str, entries: dict) -> None:
    path, results = _results(workshop)
    results[part] |= entries
    path.with_suffix(".new").write_text(json.dumps(results, indent=1))
    path.with_suffix(".new").replace(path)


def _machine(provider: str) -> str:
    machine = describe_machine(provider)
    versions = library_versions(("onnxruntime", *EXPORT_LIBRARIES))
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    gpu = f" with an {machine.gpu}" if machine.gpu else ""
    return f"Measured on {machine.cores} cores of an {machine.cpu}{gpu}; {libraries}."


def _arguments() -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help="words of a row's title: MiniLM, int8, smollm2,int4; all if none")
    add("--keep", type=Path, help="keep environments, builds, logs and results in this folder")
    add("--only", choices=STEPS, action="append", help="run this step alone; may be repeated")
    add("--rebuild", action="store_true", help="build ours anew for these rows")
    add("--provider", choices=(CPU, CUDA), default=CPU)
    arguments = parser.parse_args()
    if arguments.only and not arguments.keep:
        parser.error("--only needs --keep, to hand one step's work to the next")
    arguments.only = arguments.only or STEPS
    if arguments.rebuild and "build" not in arguments.only:
        parser.error("--rebuild needs the build step")
    rows, chosen = rows_for(arguments.provider), []
    for words in arguments.rows or [""]:
        if not (found := matching(rows, words)):
            parser.error(f"{words!r} is in no row: {'; '.join(row.title for row in rows)}")
        chosen += found
    return arguments, [row for row in rows if row in chosen]


def main() -> None:
    arguments, rows = _arguments()
    require_provider(arguments.provider)
    with ExitStack() as stack:
        root = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root.mkdir(parents=True, exist_ok=True)
        workshop = Workshop(root.resolve(), arguments.provider)
        for row in rows if arguments.rebuild else ():
            shutil.rmtree(workshop.folder(OURS, row), ignore_errors=True)
        for name, step in zip(STEPS, (build, time_rows, time_jobs), strict=True):
            if name in arguments.only:
                step(workshop, rows)
        _, results = _results(workshop)
    if set(arguments.only) != {"build"}:
        page.publish(results, arguments.provider)


if __name__ == "__main__":
    try:
        main()
    except (Failure, KilnError) as error:
        sys.exit(str(error))
