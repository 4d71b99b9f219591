"""Build and time everything, with nothing else running, and rewrite docs/speed.md."""

import argparse
import json
import tempfile
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

from benchmarks import page
from benchmarks.contenders import OURS, PEERS, PLAIN, Failure
from benchmarks.measure import measure
from benchmarks.table import MODELS, ROWS, Model
from workers.pipeline.machine import describe_machine
from workers.pipeline.provenance import EXPORT_LIBRARIES, library_versions


def run_model(work: Path, model: Model, results: dict) -> None:
    cost = {contender.name: contender.build(work, model) for contender in (PLAIN, OURS)}
    folder = OURS.folder(work, model)
    size = sum(path.stat().st_size for path in folder.glob("*.onnx*"))
    cost["size"] = size / int((folder / "parameter_bytes").read_text())
    results["cost"][model.name] = cost

    ready, failed = [PLAIN, OURS], {}
    for peer in (peer for peer in PEERS if peer.only in (None, model.name)):
        try:
            peer.build(work, model)
            ready.append(peer)
        except Failure:
            failed[peer.name] = "failed"
    own = [row for row in ROWS if row.model is model]
    for _, rows in groupby(own, lambda row: row.graph(merged=True)):
        for title, found in measure(work, list(rows), ready).items():
            results["rows"][title] = found | failed
            brief = {
                k: round(v["value"], 2) if isinstance(v, dict) else v for k, v in found.items()
            }
            print(title, brief | failed, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--keep", type=Path, help="keep builds, logs and results in this folder")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        work = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        work.mkdir(parents=True, exist_ok=True)
        stored = work / "results.json"
        results = json.loads(stored.read_text()) if stored.exists() else {"rows": {}, "cost": {}}
        machine, versions = describe_machine(), library_versions(("onnxruntime", *EXPORT_LIBRARIES))
        libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
        results["machine"] = f"Measured on {machine.cores} cores of an {machine.cpu}; {libraries}."
        for name in arguments.models or MODELS:
            run_model(work.resolve(), MODELS[name], results)
            stored.write_text(json.dumps(results))
    if results["cost"].keys() == MODELS.keys():
        page.write(results)


if __name__ == "__main__":
    main()
