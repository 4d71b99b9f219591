"""`... FOLDER CORE`: try the model types on standard input. Each gives a line of JSON.

Starting a producer's process would take longer than a tiny job. So this process imports the
libraries once, and forks for each type. Under transformers 5 it makes the checkpoint, and leaves
those that Optimum takes in the folder, for a second run under transformers 4.
"""

import json
import multiprocessing
import os
import shutil
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers

from onnxkiln_workers.contract.errors import KilnError, first_line, one_line
from onnxkiln_workers.contract.progress import Emit
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.__main__ import carry_out
from onnxkiln_workers.exporters.bundle.orders import ProducerOrder
from onnxkiln_workers.exporters.checkpoint.architectures import installed_exporter
from onnxkiln_workers.exporters.checkpoint.repository import local_repository
from onnxkiln_workers.exporters.checkpoint.transformers5.catalog import classes_by_type
from onnxkiln_workers.exporters.resolve import choose_producer
from onnxkiln_workers.pipeline import producer
from onnxkiln_workers.pipeline.run import run_pipeline
from onnxkiln_workers.startup import loading_libraries

SECONDS = 90


def trial(model_type: str, folder: Path) -> dict[str, Any]:
    checkpoint = folder / "checkpoint"
    request = OptimizeRequest(model_id=str(checkpoint), benchmark=False)
    try:
        if installed_exporter() == "traced":
            if model_type not in classes_by_type():
                return {"stage": "class", "reason": "It has no Auto class."}
            try:
                import_module("benchmarks.coverage.tiny").save_tiny(model_type, checkpoint)
            except Exception as error:
                return {"stage": "shrink", "reason": one_line(error.__cause__ or error)}
            if choose_producer(local_repository(checkpoint), request) == "optimum":
                return {"left": True}
        report = run_pipeline(request, folder / "artifact", folder / "scratch", lambda _: None)
    except KilnError as error:
        return {"reason": error.message.replace(str(folder), "")}
    except Exception as error:
        return {"reason": f"The job failed ({first_line(error)})."}
    blocks = [block for graph in report.graphs for block in graph.attention]
    return {
        "stage": "done",
        "dropped": [each.name for each in report.dropped_passes],
        "task": report.source.task,
        "route": report.source.exporter,
        "blocks": len(blocks),
        "fused": sum(block.fused for block in blocks),
        "unfused": sorted({str(block.reason) for block in blocks if not block.fused}),
    }


def in_a_fork(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=lambda: writer.send(work()))
    process.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(SECONDS) else {"reason": f"It took over {SECONDS} s."}
    except EOFError:
        return {"reason": "Its process died."}
    finally:
        process.kill()
        process.join()


def prepare() -> None:
    """Orders for this process's exporter are carried out here."""
    apart = producer.carry_out

    def here_or_apart(order: ProducerOrder, emit: Emit) -> None:
        (carry_out if order.producer == installed_exporter() else apart)(order, emit)

    producer.carry_out = here_or_apart
    import_module(f"onnxkiln_workers.exporters.{installed_exporter()}.producer")
    if installed_exporter() == "traced":
        import_module("benchmarks.coverage.tiny")
    transformers.logging.disable_progress_bar()


def main(root: Path, core: int) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[core]])
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Some models print.
    with loading_libraries():
        prepare()
    for model_type in map(str.strip, sys.stdin):
        folder = root / model_type
        result = in_a_fork(lambda: trial(model_type, folder))  # noqa: B023
        if not result.get("left"):
            shutil.rmtree(folder, ignore_errors=True)
        print(json.dumps({"type": model_type, "stage": "job", **result}), file=results, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
