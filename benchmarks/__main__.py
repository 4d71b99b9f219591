"""Build every contender, time them with nothing else running, and rewrite docs/speed.md."""

import argparse
import shutil
import sys
import tempfile
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

from benchmarks import cost, page
from benchmarks.contenders import EVERYONE, OURS, OWN, PEERS, PLAIN, Contender, entrants
from benchmarks.listing import cost_line, listing, size_line
from benchmarks.measure import measure
from benchmarks.results import Results, key_of, machine_words
from benchmarks.table import CPU, CUDA, JOB_MODELS, Row, matching, rows_for
from benchmarks.workshop import Failure, Workshop
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.pipeline.runtime.sessions import require_provider

STEPS = ("build", "time", "cost")
# For --without.
LEFT_OUT = {each.name: (each,) for each in EVERYONE if each is not PLAIN} | {
    "peers": PEERS,
    "ours": OWN,
}


def build(workshop: Workshop, rows: list[Row]) -> None:
    """Everything that a busy machine cannot spoil: the files, and their accuracy."""
    for row in rows:
        _build(workshop, PLAIN, row)
        if row.precision != "fp32" or row.new_tokens:
            workshop.make_cases(row)
    entries = {
        (contender, workshop.folder(contender, row)): row
        for row in rows
        for contender in workshop.entrants(row)
    }
    for (contender, _), row in entries.items():
        try:
            _build(workshop, contender, row)
            if accuracy := workshop.accuracy(contender, row):
                print(row.model.name, row.precision, contender.name, accuracy, flush=True)
        except Failure as failure:
            print(failure, flush=True)


def _build(workshop: Workshop, contender: Contender, row: Row) -> None:
    if not workshop.is_built(contender, row):
        print(f"Building {workshop.folder(contender, row)}", flush=True)
    workshop.build(contender, row)


def time_rows(workshop: Workshop, rows: list[Row], results: Results, rounds: int | None) -> None:
    """A row that lacks ours or a peer is shown, and does not replace a whole one."""
    for row in rows:
        for contender in workshop.entrants(row):
            if not (workshop.is_built(contender, row) or workshop.has_failed(contender, row)):
                raise Failure(f"{contender.name} is not built for {row.title}; run the build step.")
    for _, group in groupby(rows, lambda row: (row.model, row.table, row.graph(merged=True))):
        found = measure(workshop, list(group), rounds)
        print(f"\n{listing(found, workshop.provider)}", flush=True)
        for row, cells in found.items():
            needed = (each for each in entrants(row, workshop.provider) if each in (OURS, *PEERS))
            if all(each.name in cells for each in needed) and not workshop.earlier:
                results.store("rows", key_of(row), cells)
                results.store("machine", key_of(row), machine_words(workshop.provider))
    print(f"\n{machine_words(workshop.provider)}")


def time_jobs(workshop: Workshop, rows: list[Row], results: Results) -> None:
    for model, row in {row.model: row for row in rows if row.table == "fp32"}.items():
        if workshop.is_built(OURS, row):
            results.store("size", model.name, size := cost.size(workshop, row))
            print(size_line(model, size), flush=True)
        if model in JOB_MODELS:
            results.store("cost", model.name, spent := cost.of_exports(workshop, row))
            print(cost_line(model, spent), flush=True)


def _arguments() -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help="words of a row or suite: generation, smollm2,int4; all if none")
    add("--keep", type=Path, help="keep environments, builds, logs and results in this folder")
    add("--only", choices=STEPS, action="append", help="run this step alone; may be repeated")
    add("--rebuild", action="store_true", help="build ours anew for these rows")
    add(
        "--without",
        choices=LEFT_OUT,
        action="append",
        default=[],
        metavar="NAME",
        help="leave out peers, ours, or one contender; may be repeated",
    )
    add("--earlier", type=Path, help="also time ours from this --keep folder; nothing is recorded")
    add("--rounds", type=int, help="in place of each suite's own number")
    add("--provider", choices=(CPU, CUDA), default=CPU)
    arguments = parser.parse_args()
    if arguments.only and not arguments.keep:
        parser.error("--only needs --keep, to hand one step's work to the next")
    arguments.only = arguments.only or STEPS
    if arguments.rebuild and "build" not in arguments.only:
        parser.error("--rebuild needs the build step")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.earlier and not any(arguments.earlier.glob("*/ours*")):
        parser.error(
            f"{arguments.earlier} holds no build of ours; give another run's --keep folder"
        )
    rows, chosen = rows_for(arguments.provider), []
    for words in arguments.rows or [""]:
        if not (found := matching(rows, words)):
            parser.error(f"{words!r} is in no row: {'; '.join(row.title for row in rows)}")
        chosen += found
    return arguments, [row for row in rows if row in chosen]


def main() -> None:
    arguments, rows = _arguments()
    provider, earlier = arguments.provider, arguments.earlier
    require_provider(provider)
    with ExitStack() as stack:
        root = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root.mkdir(parents=True, exist_ok=True)
        without = tuple(each for name in arguments.without for each in LEFT_OUT[name])
        workshop = Workshop(root.resolve(), provider, without, earlier and earlier.resolve())
        results = Results(root / f"results-{provider}.json")
        for row in rows if arguments.rebuild else ():
            for own in (each for each in workshop.entrants(row) if each in OWN):
                shutil.rmtree(workshop.folder(own, row), ignore_errors=True)
        if "build" in arguments.only:
            build(workshop, rows)
        if "time" in arguments.only:
            time_rows(workshop, rows, results, arguments.rounds)
        if "cost" in arguments.only:
            time_jobs(workshop, rows, results)
        if set(arguments.only) != {"build"} and provider == CPU:
            page.publish(results.read())


if __name__ == "__main__":
    try:
        main()
    except (Failure, KilnError) as error:
        sys.exit(str(error))
