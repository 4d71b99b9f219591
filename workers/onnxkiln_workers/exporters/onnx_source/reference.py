"""Run an input graph on generated inputs, and keep what its builds are compared with."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.agreement import (
    BOUND,
    JITTER,
    MAX_KEPT_VALUES,
    Tensors,
    expect,
)
from onnxkiln_workers.exporters.bundle.cases import Case, Output, Reference
from onnxkiln_workers.exporters.onnx_source.input_roles import (
    Slot,
    all_nodes,
    size_hints,
    slots_of,
    traced_sizes,
)
from onnxkiln_workers.exporters.onnx_source.probes import (
    Plan,
    Probe,
    plans_for,
    probe_of,
    readings,
    traced_readings,
)
from onnxkiln_workers.pipeline.runtime.graph_files import save_graph
from onnxkiln_workers.pipeline.runtime.runner import outputs_of
from onnxkiln_workers.pipeline.runtime.sessions import open_session

# One rounding step of fp16 is 1e-3, and fused operators round at other places.
HALF_PRECISION_BOUND = 2e-2
HALF_PRECISION = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
# The operators whose long sums make most of a graph's rounding.
ROUNDING = {"Conv", "Gemm", "LayerNormalization", "MatMul", "Softmax"}


@dataclass(frozen=True)
class Original:
    """What the input graph answered."""

    references: list[Reference]
    bound: float
    notes: list[str]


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
        probes[key] = probe, reference_of(probe, outputs)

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
    references = [reference for _, reference in probes.values()]
    return Original(references, HALF_PRECISION_BOUND if half else BOUND, notes)


def save_jittered(model: ir.Model, path: Path) -> None:
    """The graph as if its layers rounded their outputs differently."""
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
    save_graph(model, path)


def _first_reading(
    session: ort.InferenceSession, tries: Iterable[Plan], slots: list[Slot]
) -> tuple[Probe, Tensors] | str:
    """The first reading of a plan that runs and gives numbers, or why the first one did not."""
    causes = []
    for reading in tries:
        probe = probe_of(reading, slots)
        try:
            outputs = outputs_of(session, probe.feed)
        except MemoryError:
            raise
        except Exception as error:
            causes.append(f"{probe.name}: {one_line(error)}")
            continue
        real = (output.expected for output in reference_of(probe, outputs).calls[0][1].values())
        if not any(e and e.values.dtype.kind == "f" and np.isnan(e.values).any() for e in real):
            return probe, outputs
        causes.append(f"{probe.name}: it gives NaN")
    return causes[0]


def reference_of(probe: Probe, outputs: Tensors) -> Reference:
    """Padded positions are kept apart from the real ones."""
    kept = {}
    for name, value in outputs.items():
        is_cache = name.startswith("present")
        limit, marks = MAX_KEPT_VALUES // (len(outputs) if is_cache else 1), _marks(probe, value)
        padded = None if marks is None or marks.all() else expect(value, marks == 0, limit // 8)
        line = probe.name, "present" if is_cache else name
        kept[name] = Output(line, expect(value, marks, limit), padded)
    return Reference(Case(probe.name, probe.feed), [(probe.name, kept)])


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
