"""Build the artifact in each precision, and check it."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxkiln_workers.contract.accuracy import Accuracy, Layer, Precision
from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.measurements import Benchmark, Parity
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.pipeline.quantize.mixed_precision import Quantizer
from onnxkiln_workers.reporting.captions import against_bound

_BUILT_IN_DOUBT = (
    " The built-in samples may be unlike what the model knows, and its answers to them near ties: "
    "try your own first."
)


@dataclass
class Build:
    """A complete artifact but for its card and report."""

    precision: Precision
    folder: Path
    accuracy: Accuracy | None = None
    layers: list[Layer] = field(default_factory=list)
    # Whether it runs every parity case and the card's snippet; fp32 has its own, stricter check.
    runs: Parity | None = None
    benchmark: Benchmark | None = None
    error: KilnError | None = None  # why it cannot be delivered


def build_candidates(
    precisions: Sequence[Precision],
    source: Path,
    quantizer: Quantizer,
    verify_runs: Callable[[Path], Parity],
    emit: Emit,
) -> list[Build]:
    """`source` is the fp32 artifact; the others are made beside it."""
    is_auto = len(precisions) > 1
    builds = []
    for precision in precisions:
        build = Build(precision, source if precision == "fp32" else source.with_name(precision))
        try:
            if precision == "fp32":
                build.accuracy = quantizer.judge(source)
            else:
                _lower(build, source, quantizer, verify_runs, is_auto)
            _judge(build)
        except KilnError as error:
            build.error = error
        except (OSError, MemoryError):
            raise
        except Exception as error:
            build.error = KilnError(
                ErrorCode.ACCURACY_FAILED,
                f"The model does not run in {precision} ({one_line(error)}). Ask for a higher "
                "precision.",
            )
        if build.error and is_auto:
            emit(Log(level="warning", message=build.error.message))
        builds.append(build)
    return builds


def _lower(
    build: Build,
    source: Path,
    quantizer: Quantizer,
    verify_runs: Callable[[Path], Parity],
    is_auto: bool,
) -> None:
    shutil.rmtree(build.folder, ignore_errors=True)
    shutil.copytree(source, build.folder, ignore=shutil.ignore_patterns("*.onnx", "*.onnx_data"))
    build.layers, build.accuracy = quantizer.lower(
        build.precision, build.folder, among_others=is_auto
    )
    if build.accuracy.passed:
        build.runs = verify_runs(build.folder)


def _judge(build: Build) -> None:
    assert build.accuracy is not None
    if not build.accuracy.passed:
        missed = ", ".join(
            against_bound(each) for each in build.accuracy.metrics if not each.passed
        )
        raised = sum(layer.precision != build.precision for layer in build.layers)
        even = f", even with {raised} of its {len(build.layers)} layers at a higher precision"
        way_out = "fewer passes" if build.precision == "fp32" else "a higher precision"
        doubt = _BUILT_IN_DOUBT if build.accuracy.source == "built-in" else ""
        raise KilnError(
            ErrorCode.ACCURACY_FAILED,
            f"In {build.precision} the model misses its accuracy bounds on "
            f"{build.accuracy.samples} samples{even if raised else ''}: {missed}. Ask for "
            f"{way_out}, or set bounds that you can accept.{doubt}",
        )
    if build.runs is not None and not build.runs.passed:
        raise KilnError(
            ErrorCode.PARITY_FAILED,
            f"In {build.precision} the model fails on an input that fp32 takes. "
            f"{build.runs.failure} Ask for a higher precision.",
        )
