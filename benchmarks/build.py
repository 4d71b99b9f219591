"""Make one contender's files for one model: `build CONTENDER MODEL PLAIN OUTPUT`.

Each runs in a process of its own, with its own packages first on the path.
"""

import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.table import MODELS, ROWS, Model


def plain(model: Model, _: Path, output: Path) -> None:
    from optimum.exporters.onnx import main_export

    cached = model.task == "text-generation" or model.has_two_stacks
    task = f"{model.task}-with-past" if cached else model.task
    main_export(model.hub_id, output, task, library_name="transformers")


def ours(model: Model, _: Path, output: Path) -> None:
    """The job's stages but for verify and benchmark, which are timed apart."""
    from workers.contract.graphs import PASS_NAMES
    from workers.contract.request import OptimizeRequest
    from workers.pipeline import package, provenance
    from workers.pipeline.export import export_model
    from workers.pipeline.optimize import optimize_graphs
    from workers.pipeline.resolve import resolve

    with tempfile.TemporaryDirectory(dir=output.parent) as work:
        request = OptimizeRequest(model_id=model.hub_id, task=model.task)
        checkpoint = resolve(request, Path(work, "checkpoint"), lambda event: None)
        subject = checkpoint.load()
        graphs = export_model(
            subject.model, model.task, Path(work, "plain"), sentence_head=checkpoint.sentence_head
        )
        output.rmdir()
        package.add_model_files(checkpoint, subject.model, output)
        optimize_graphs(graphs, output, PASS_NAMES, subject.config, "cpu", model.logits == "last")
    for path in output.glob("*.onnx*"):
        provenance.file_entry(path, output)
    weights = sum(parameter.nbytes for parameter in subject.model.parameters())
    (output / "parameter_bytes").write_text(str(weights))


def onnxruntime_optimizer(model: Model, source: Path, output: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    for name in _graphs(model):
        optimize_model(str(source / name), *model.family).save_model_to_file(str(output / name))


def onnxslim(model: Model, source: Path, output: Path) -> None:
    from onnxslim import slim

    for name in _graphs(model):
        slim(str(source / name), str(output / name))


def genai_builder(model: Model, _: Path, output: Path) -> None:
    from huggingface_hub import snapshot_download

    source = snapshot_download(model.hub_id, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    options = ["-p", "fp32", "-e", "cpu", "-c", str(output / "cache")]
    sys.argv = ["builder", "-i", source, "-o", str(output), *options]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def _graphs(model: Model) -> set[str]:
    """The peers do not look inside a merged decoder, so they get its cached half."""
    return {row.graph(merged=False) for row in ROWS if row.model is model}


if __name__ == "__main__":
    builder, name, source, output = sys.argv[1:]
    shutil.rmtree(output, ignore_errors=True)
    Path(output).mkdir(parents=True)
    globals()[builder](MODELS[name], Path(source), Path(output))
    # Not getrusage, whose peak includes the parent's.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path(output, "peak_bytes").write_text(str(int(peak[1]) * 1024))
