"""Compare a rewritten graph with the original, on generated inputs."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.exporters.bundle.agreement import (
    BOUND,
    JITTER,
    MAX_KEPT_VALUES,
    Expected,
    Finding,
    Tensors,
    bound_for,
    compare,
    expect,
    is_near_miss,
    judge,
)
from onnxkiln_workers.exporters.onnx_source.input_roles import (
    Slot,
    all_nodes,
    size_hints,
    slots_of,
    traced_sizes,
)
from onnxkiln_workers.exporters.onnx_source.onnx_file import read_model
from onnxkiln_workers.exporters.onnx_source.probes import (
    Plan,
    Probe,
    plans_for,
    probe_of,
    readings,
    traced_readings,
)
from onnxkiln_workers.pipeline.runtime.binding import run_once
from onnxkiln_workers.pipeline.runtime.graph_files import save_graph
from onnxkiln_workers.pipeline.runtime.sessions import open_session

# One rounding step of fp16 is 1e-3, and fused operators round at other places.
HALF_PRECISION_BOUND = 2e-2
HALF_PRECISION = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
# The operators whose long sums make most of a graph's rounding.
ROUNDING = {"Conv", "Gemm", "LayerNormalization", "MatMul", "Softmax"}

# A line of the report: the probe and the output.
Line = tuple[str, str]


@dataclass(frozen=True)
class Original:
    """What the original graph answered. Padded positions are kept apart from the real ones."""

    source: Path
    probes: list[tuple[Probe, dict[str, Expected], dict[str, Expected]]]
    bound: float
    notes: list[str]
    # How far rounding alone moves the outputs. Measured only after a near miss.
    noise: dict[Line, list[Finding]] = field(default_factory=dict)


def run_original(source: Path, model: ir.Model, provider: Provider) -> Original:
    try:
        session = open_session(source, provider)
        slots = slots_of(model)
    except (KilnError, MemoryError):
        raise
    except Exception as error:
        raise _unrunnable(source, f"onnxruntime cannot use it ({one_line(error)})") from error
    extents, traced = size_hints(model, slots), traced_sizes(model)
    probes, ran, refusals = {}, set(), {}
    for plan in plans_for(slots):
        tries = chain(readings(plan, slots, extents), traced_readings(plan, slots, traced))
        answer = _first_reading(session, tries, slots)
        if isinstance(answer, str):
            refusals[plan] = answer
            continue
        probe, outputs = answer
        if plan.length > 1 or plan.past:  # attention over one token checks next to nothing
            ran.add(plan.flag)
        key = (probe.name, plan.padding, plan.length if _is_static(slots) else 0)
        probes[key] = (probe, *_split(probe, outputs))

    switched = any(slot.role == "flag" for slot in slots)
    for plan, cause in refusals.items():
        if not ran or (switched and plan.flag not in ran):
            raise _unrunnable(source, f"it refuses the inputs generated for it ({cause})")
    notes = [
        f"The input graph refused {len(refusals)} of the generated inputs, so they were left out "
        f"({cause})."
        for cause in list(refusals.values())[:1]
    ]
    if any(probe.traced for probe, *_ in probes.values()):
        notes.append(
            "The input graph declares dynamic shapes, but its trace has fixed some sizes. It was "
            "checked at those sizes; export it with dynamo=True to free them."
        )
    values = [*model.graph.inputs, *model.graph.outputs]
    values += [value for graph in model.graphs() for value in graph.initializers.values()]
    half = any(value.dtype in HALF_PRECISION for value in values)
    return Original(source, list(probes.values()), HALF_PRECISION_BOUND if half else BOUND, notes)


def check_rewrite(path: Path, original: Original, provider: Provider) -> tuple[Parity, bool]:
    """Parity at the real positions, and whether the padded positions kept their values too."""
    findings, at_padding = _findings(path, original, provider)
    cases = [judge(*line, found, original.bound) for line, found in findings.items()]
    if any(map(is_near_miss, cases)):
        if not original.noise:
            original.noise.update(_noise(original, path.parent, provider))
        cases = [
            judge(*line, found, bound_for(original.noise.get(line, ())))
            for line, found in findings.items()
        ]
    return Parity.of(cases), judge("", "", at_padding, max(c.bound for c in cases)).passed


def _findings(
    path: Path, original: Original, provider: Provider
) -> tuple[dict[Line, list[Finding]], list[Finding]]:
    """At the real positions, by line of the report, and at the padded ones."""
    at_padding = [Finding(0.0)]
    try:
        session = open_session(path, provider)
    except (KilnError, MemoryError):
        raise
    except Exception as error:
        cause = one_line(error).replace(f"{path.parent}/", "")
        return {("loading", "the graph"): [Finding(None, cause)]}, at_padding

    peaks: dict[str, float] = defaultdict(float)
    for _, real, _ in original.probes:
        for name, expected in real.items():
            peaks[name] = max(peaks[name], expected.peak)
    findings: dict[Line, list[Finding]] = defaultdict(list)
    for probe, real, padded in original.probes:
        try:
            outputs = _run(session, probe.feed)
        except MemoryError:
            raise
        except Exception as error:
            findings[probe.name, "the run"].append(Finding(None, one_line(error)))
            continue
        for name, expected in real.items():
            group = "present" if name.startswith("present") else name
            if name not in outputs:
                findings[probe.name, group].append(Finding(None, "the graph lacks this output"))
                continue
            findings[probe.name, group].append(compare(outputs[name], expected, peaks[name]))
            if name in padded:
                at_padding.append(compare(outputs[name], padded[name], peaks[name]))
    return findings, at_padding


def _noise(original: Original, scratch: Path, provider: Provider) -> dict[Line, list[Finding]]:
    """How far the original moves when its layers round their outputs differently."""
    model, _ = read_model(original.source)
    for index, node in enumerate(node for node in all_nodes(model) if node.op_type in ROUNDING):
        value, uses = node.outputs[0], list(node.outputs[0].uses())
        settings = {"mean": 1.0, "scale": JITTER, "seed": float(index)}
        factor = ir.node("RandomNormalLike", [value], settings)
        product = ir.node("Mul", [value, factor.outputs[0]])
        factor.outputs[0].name, product.outputs[0].name = (f"{value.name}~{n}" for n in (0, 1))
        factor.name, product.name = factor.outputs[0].name, product.outputs[0].name
        node.append([factor, product])
        for reader, position in uses:
            reader.replace_input_with(position, product.outputs[0])
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "jittered.onnx")
        save_graph(model, path)
        del model
        return _findings(path, original, provider)[0]


def _first_reading(
    session: ort.InferenceSession, tries: Iterable[Plan], slots: list[Slot]
) -> tuple[Probe, Tensors] | str:
    """The first reading of a plan that runs and gives numbers, or why the first one did not."""
    causes = []
    for reading in tries:
        probe = probe_of(reading, slots)
        try:
            outputs = _run(session, probe.feed)
        except MemoryError:
            raise
        except Exception as error:
            causes.append(f"{probe.name}: {one_line(error)}")
            continue
        real, _ = _split(probe, outputs)
        if not any(e.values.dtype.kind == "f" and np.isnan(e.values).any() for e in real.values()):
            return probe, outputs
        causes.append(f"{probe.name}: it gives NaN")
    return causes[0]


def _run(session: ort.InferenceSession, feed: Tensors) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    return dict(_flat(dict(zip(names, run_once(session, feed), strict=True))))


def _flat(outputs: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Sequences and maps become one array for each element."""
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            yield f"{prefix}{name}.length", np.array(len(items))
            yield from _flat(items, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", np.asarray(value)


def _split(probe: Probe, outputs: Tensors) -> tuple[dict[str, Expected], dict[str, Expected]]:
    real, padded = {}, {}
    for name, value in outputs.items():
        limit = MAX_KEPT_VALUES // (len(outputs) if name.startswith("present") else 1)
        marks = _marks(probe, value)
        real[name] = expect(value, marks, limit)
        if marks is not None and not marks.all():
            padded[name] = expect(value, marks == 0, limit // 8)
    return real, padded


def _marks(probe: Probe, value: np.ndarray) -> np.ndarray | None:
    for mask in probe.marks:
        if value.ndim == 4 and value.shape[::2] == mask.shape:
            return mask[:, None]
        for layout in (mask, mask.T):
            if value.shape[:2] == layout.shape:
                return layout
    return None


def _is_static(slots: list[Slot]) -> bool:
    """Then plans of different lengths give the same shapes, with other values."""
    return all(isinstance(size, int) for slot in slots for size in slot.dims)


def _unrunnable(source: Path, cause: str) -> KilnError:
    return KilnError(
        ErrorCode.UNRUNNABLE_MODEL,
        f"{source.name} cannot be rewritten, because the result could not be checked: {cause}. "
        "Make sure that onnxruntime runs the file as it is, and that it declares its input shapes.",
    )
