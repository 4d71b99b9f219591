"""Run the passes over an ONNX file that we did not export. Loads neither torch nor transformers."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import (
    EXACT_PASSES,
    PASS_NAMES,
    GraphReport,
    PassName,
    Provider,
)
from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.contract.report import RewriteReport
from onnxkiln_workers.exporters.bundle.agreement import BOUND, widening_note
from onnxkiln_workers.exporters.onnx_source.onnx_file import read_model
from onnxkiln_workers.exporters.onnx_source.reference import check_rewrite, run_original
from onnxkiln_workers.passes.options import PassOptions
from onnxkiln_workers.passes.run import run_passes
from onnxkiln_workers.pipeline.package.provenance import (
    caveats,
    file_entry,
    library_versions,
    requirements,
)
from onnxkiln_workers.pipeline.runtime.graph_files import save_graph
from onnxkiln_workers.pipeline.runtime.host_lock import heavy_work
from onnxkiln_workers.pipeline.runtime.progress import Stages
from onnxkiln_workers.pipeline.runtime.sessions import require_provider
from onnxkiln_workers.pipeline.search import keep_sound_passes
from onnxkiln_workers.targets import TARGETS


@dataclass(frozen=True)
class _Candidate:
    graph: GraphReport
    files: list[Path]
    same_at_padding: bool


def rewrite_file(
    source: Path,
    target: Path,
    *,
    passes: Sequence[PassName] = EXACT_PASSES,
    provider: Provider = "cpu",
    num_heads: int | None = None,
    hidden_size: int | None = None,
    emit: Emit,
) -> RewriteReport:
    """Write `target` only once it agrees with `source`, which is never changed."""
    require_provider(provider, for_optimum=False)
    model, data = read_model(source)
    _protect({source, *data}, target)
    options = PassOptions(TARGETS[provider], num_heads, hidden_size)
    names = [name for name in PASS_NAMES if name in passes]
    stages = Stages(emit)

    with heavy_work(emit), _staging(target) as staging:
        with stages.run("resolve"):
            original = run_original(source, model, provider)
        del model

        def attempt(chosen: Sequence[PassName]) -> tuple[_Candidate, Parity]:
            for stale in staging.iterdir():
                stale.unlink()
            with stages.run("optimize"):
                fresh, _ = read_model(source)
                graph = run_passes(fresh, chosen, options, target.name)
                _declare_weights(fresh)
                files = save_graph(fresh, staging / target.name)
                del fresh
            with stages.run("verify"):
                parity, same_at_padding = check_rewrite(staging / target.name, original, provider)
            return _Candidate(graph, files, same_at_padding), parity

        sound = keep_sound_passes(names, attempt)
        if not sound.parity.passed:
            raise KilnError(
                ErrorCode.PARITY_FAILED,
                f"{source.name} differs from its own copy, so no rewrite can be checked. "
                f"{sound.parity.failure} If it draws random numbers, as dropout does, export it "
                "again in eval mode.",
            )
        candidate = sound.result
        entries = [file_entry(path, staging) for path in candidate.files]
        # The graph last: once it is there, its data is too.
        for path in sorted(candidate.files, key=lambda path: path.name == target.name):
            path.replace(target.with_name(path.name))

    for dropped in sound.dropped:
        emit(Log(level="warning", message=f"Left out the pass {dropped.name}. {dropped.reason}"))
    notes = original.notes + widening_note(sound.parity.cases, original.bound)
    notes += caveats([candidate.graph])
    if not candidate.same_at_padding:
        notes.append("Outputs at padded positions differ from the input graph's; no others do.")
    if original.bound != BOUND:
        notes.append(f"The graph computes in 16 bits, so the bound is {original.bound:g}.")
    return RewriteReport(
        versions=library_versions(),
        graphs=[candidate.graph],
        dropped_passes=sound.dropped,
        parity=sound.parity,
        requires=requirements([candidate.graph], provider),
        files=entries,
        notes=notes,
    )


def _declare_weights(model: ir.Model) -> None:
    """Loading declares every weight's type and shape; so must saving, to be a fixed point."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None and not value.is_graph_input():
                value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())


def _protect(inputs: set[Path], target: Path) -> None:
    if target.is_dir():
        raise _bad_target(target, "it is a folder")
    for written in (target, target.with_name(f"{target.name}_data")):
        if written.exists() and any(written.samefile(path) for path in inputs):
            raise _bad_target(target, f"that would replace {written.name}, a part of the input")


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """A folder on the target's file system, so that publishing is a rename."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".onnxkiln-", dir=target.parent))
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise _bad_target(target, f"its folder is not usable ({error.strerror})") from error
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _bad_target(target: Path, cause: str) -> KilnError:
    return KilnError(
        ErrorCode.INVALID_VALUE, f"{target} cannot be written: {cause}. Name another output file."
    )
