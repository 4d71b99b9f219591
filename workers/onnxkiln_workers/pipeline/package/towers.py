"""Cut each tower out of the build that is delivered, and check it against the whole graph."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.measurements import Parity, ParityCase
from onnxkiln_workers.contract.report import CheckFailed, Report
from onnxkiln_workers.exporters.bundle.agreement import (
    BOUND,
    TF32_BOUND,
    Finding,
    Tensors,
    compare,
    expect,
    judge,
)
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.passes.fit.limits import seal
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.runtime.cuts import keep_only
from onnxkiln_workers.pipeline.runtime.graph_files import data_file, load_graph
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.other_runtimes import Runtime, oldest_runtime
from onnxkiln_workers.pipeline.runtime.progress import counted, doing
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.pipeline.verify.parity import Verifier
from onnxkiln_workers.targets import CPU, Target

# Shape inference cannot read another file. It reads sizes, which are int64, and a few scales.
_MOST_SIZES, _MOST_SCALES = 128, 8
# onnxruntime maps the weights into memory as they lie.
_ALIGNMENT = 64

# A graph's outputs on each parity case.
_Run = Callable[[Graph], list[Tensors]]


def add_towers(build: Build, report: Report, verifier: Verifier) -> None:
    """Add them to the build's folder, and their checks to the report. Raises if one fails."""
    bundle, target, exact = verifier.bundle, verifier.target, build.precision == "fp32"
    if not (towers := bundle.manifest.towers):
        return
    (whole,) = bundle.manifest.graphs
    run = _runner(build.folder, verifier, oldest_runtime(target))
    wanted = run(whole)
    doing("cutting out the towers")
    cut_towers(build.folder / whole.file, towers, target)
    # On a GPU, two sessions may choose kernels that round half precision differently.
    bound = BOUND if exact or target.provider == "cpu" else TF32_BOUND
    parity = Parity.of(
        line
        for graph in counted((whole, *towers), "checking graph")
        for line in _compared(build.folder, graph, run, wanted, bound)
    )
    if parity.passed:
        usage, notes = verifier.check_usage(build.folder, exact)
        parity = Parity.join(parity, usage)
        report.notes += notes
    report.parity = Parity.join(report.parity, parity)
    if not parity.passed:
        raise CheckFailed(
            ErrorCode.PARITY_FAILED,
            f"The towers of {report.source.model_id} do not give the whole model's embeddings, so "
            f"there is no artifact. {parity.failure} The report lists every case.",
            report,
        )
    report.notes.append(
        f"{' and '.join(tower.file for tower in towers)} each embed one side alone. They and "
        f"{whole.file} read their weights from {data_file(Path(whole.file))}; keep it beside them."
    )


def towers_in(runtime: Runtime, build: Build, verifier: Verifier) -> list[ParityCase]:
    """Against the whole graph, which has run there."""
    if not (manifest := verifier.bundle.manifest).towers:
        return []
    run = _runner(build.folder, verifier, runtime)
    bound = BOUND if build.precision == "fp32" else TF32_BOUND
    wanted = run(manifest.graphs[0])
    return [
        line for t in manifest.towers for line in _compared(build.folder, t, run, wanted, bound)
    ]


def cut_towers(path: Path, towers: Sequence[Graph], target: Target = CPU) -> None:
    """Write them beside the graph at `path`. Its weights move to a data file, which all name."""
    _move_weights_out(path)
    for tower in towers:
        model = load_graph(path)
        keep_only(model.graph, tower.outputs[0])
        seal(model, target)  # The cut took away what keeps a wrong release from loading it.
        ir.save(model, path.with_name(tower.file))


def _move_weights_out(path: Path) -> None:
    model, name = load_graph(path), data_file(path).name
    with TemporaryDirectory(dir=path.parent) as scratch:  # It may have a data file already.
        with Path(scratch, name).open("wb") as file:
            for value in (v for graph in model.graphs() for v in graph.initializers.values()):
                tensor = value.const_value
                assert tensor is not None
                most = _MOST_SIZES if tensor.dtype == ir.DataType.INT64 else _MOST_SCALES
                if tensor.size <= most and not isinstance(tensor, ir.ExternalTensor):
                    continue
                file.write(bytes(-file.tell() % _ALIGNMENT))
                span = file.tell(), file.write(tensor.tobytes())
                if isinstance(tensor, ir.ExternalTensor):
                    tensor.release()
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    name, *span, tensor.dtype, shape=shape, name=str(value.name)
                )
        ir.save(model, Path(scratch, path.name))
        for written in Path(scratch).iterdir():
            written.replace(path.with_name(written.name))


def _runner(folder: Path, verifier: Verifier, runtime: Runtime | None) -> _Run:
    bundle = verifier.bundle
    cases = [Case("", bundle.reference(key).case.inputs) for key in bundle.manifest.cases]

    def run(graph: Graph) -> list[Tensors]:
        release_free_memory()
        runner = GraphRunner(folder, [graph], verifier.target, runtime=runtime)
        runner.defaults = verifier.defaults
        return [call.outputs for case in cases for call in runner.run(case)]

    return run


def _compared(
    folder: Path, graph: Graph, run: _Run, wanted: list[Tensors], bound: float
) -> Iterator[ParityCase]:
    label = f"{graph.file}, against the graph before the cut"
    try:
        got = run(graph)
    except (KilnError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's errors share no other base.
        yield judge(label, "the run", [Finding(None, one_line(error).replace(f"{folder}/", ""))])
        return
    for name in graph.outputs:
        pairs = zip(got, wanted, strict=True)
        yield judge(label, name, [compare(a[name], expect(b[name])) for a, b in pairs], bound)
