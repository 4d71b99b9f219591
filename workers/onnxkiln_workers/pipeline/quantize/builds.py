"""From a verified build, a checked candidate in each precision that a request asks for."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxkiln_workers.contract.accuracy import Precision
from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.pipeline.quantize.mixed_precision import Quantizer
from onnxkiln_workers.pipeline.quantize.prospects import Prospects
from onnxkiln_workers.pipeline.quantize.transcripts import without_scores_out_of_reach
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.reporting.captions import against_bounds
from onnxkiln_workers.targets import Target

_BUILT_IN_DOUBT = " The built-in samples may be unlike what the model knows: try your own first."


def quantize(
    bundle: Bundle,
    base: Build,
    prospects: Prospects,
    target: Target,
    verify: Callable[[Build], Build],
    emit: Emit,
) -> list[Build]:
    if not bundle.has("accuracy"):
        return [base]
    samples = without_scores_out_of_reach(bundle.read("accuracy", AccuracySet), bundle.files)
    precisions, is_auto = prospects.precisions, len(prospects.precisions) > 1
    base = replace(base, notes=(*prospects.warnings, *samples.notes, *base.notes))
    # The verified build is quicker than the plain graphs; but it cannot be its own reference.
    reference = bundle.plain if "fp32" in precisions else base.folder
    with TemporaryDirectory(dir=base.folder.parent) as scratch:
        graphs = bundle.manifest.graphs
        check = AccuracyCheck(samples, reference, graphs, target, Path(scratch), bundle.files)
        quantizer = Quantizer(base.folder, check, emit)
        builds = [_lowered(bundle, base, each, quantizer, is_auto) for each in precisions]
    del quantizer, check
    release_free_memory()
    builds = [_sound(build, verify) for build in builds]
    for build in builds if is_auto else ():
        if build.error:
            emit(Log(level="warning", message=build.error.message))
    return builds


def _lowered(
    bundle: Bundle, base: Build, precision: Precision, quantizer: Quantizer, among_others: bool
) -> Build:
    build = base
    try:
        if precision == "fp32":
            return _judged(replace(build, accuracy=quantizer.judge(build.folder)))
        folder = base.folder.with_name(f"{base.folder.name}-{precision}")
        build = replace(base, folder=folder, precision=precision, benchmark=None)
        shutil.copytree(bundle.files, folder)
        layers, accuracy = quantizer.lower(precision, folder, among_others=among_others)
        return _judged(replace(build, layers=layers, accuracy=accuracy))
    except KilnError as error:
        return replace(build, error=error.with_traceback(None))  # which would hold the quantizer
    except (OSError, MemoryError):
        raise
    except Exception as error:
        cause = f"The model does not run in {precision} ({one_line(error)})."
        failure = KilnError(ErrorCode.ACCURACY_FAILED, f"{cause} Ask for a higher precision.")
        return replace(build, error=failure)


def _judged(build: Build) -> Build:
    accuracy = build.accuracy
    assert accuracy is not None
    if accuracy.passed:
        return build
    missed = ", ".join(against_bounds(accuracy, missed_only=True))
    raised = sum(layer.precision != build.precision for layer in build.layers)
    even = f", even with {raised} of its {len(build.layers)} layers at a higher precision"
    way_out = "fewer passes" if build.precision == "fp32" else "a higher precision"
    doubt = _BUILT_IN_DOUBT if accuracy.source == "built-in" else ""
    message = (
        f"In {build.precision} the model misses its accuracy bounds on {accuracy.samples} "
        f"samples{even if raised else ''}: {missed}. Ask for {way_out}, or set bounds that you "
        f"can accept.{doubt}"
    )
    return replace(build, error=KilnError(ErrorCode.ACCURACY_FAILED, message))


def _sound(build: Build, verify: Callable[[Build], Build]) -> Build:
    """It must run every parity case and the card's snippet. Its parity stays that of fp32."""
    if build.error or build.precision == "fp32" or (runs := verify(build).parity).passed:
        return build
    error = KilnError(
        ErrorCode.PARITY_FAILED,
        f"In {build.precision} the model fails on an input that fp32 takes. {runs.failure} "
        "Ask for a higher precision.",
    )
    return replace(build, parity=Parity.join(build.parity, runs), error=error)
