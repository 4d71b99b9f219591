"""What the input graphs answer, kept for their builds to be compared with."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.exporters.bundle.agreement import JITTER
from onnxkiln_workers.exporters.bundle.answers import kept_outputs
from onnxkiln_workers.exporters.bundle.cases import Case, Output
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.onnx_source.input_roles import all_nodes
from onnxkiln_workers.pipeline.runtime.graph_files import save_graph
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.targets import Target

# The operators whose long sums make most of a graph's rounding.
ROUNDING = {"Conv", "Gemm", "LayerNormalization", "MatMul", "ReduceMean", "Softmax"}


class NoTask(Exception):
    """Why the graphs cannot be given a task's inputs. They are checked without, then."""


def open_graphs(
    name: str, folder: Path, graphs: Sequence[Graph], target: Target, max_bytes: int | None = None
) -> GraphRunner:
    try:
        return GraphRunner(folder, graphs, target, max_bytes=max_bytes)
    except (KilnError, MemoryError):
        raise
    except Exception as error:
        cause = one_line(error).replace(f"{folder}/", "")
        raise unrunnable(name, f"onnxruntime cannot load it ({cause})") from error


def calls_of(
    runner: GraphRunner, case: Case, graphs: Sequence[Graph], last_logits: bool
) -> Iterator[tuple[str, dict[str, Output]]]:
    """Each call of a task's case. The last has the cache, which holds what every call wrote."""
    calls, labels, read = runner.run(case), case.labels(), case.inputs.get("attention_mask")
    if case.inputs:
        outputs = next(calls).outputs
        if read is not None and "input_ids" not in case.inputs:
            # A sound's mask marks samples, and its outputs have frames.
            frames = next((v.shape[1] for v in outputs.values() if v.ndim == 3), read.shape[1])
            read = np.arange(frames) < np.floor(frames * read.mean(-1, keepdims=True))
        label = next(labels)
        yield label, kept_outputs(label, outputs, [] if read is None else [read], {})
    if (decoding := case.decoding) is None:
        return
    source = [] if read is None else [read]
    masks = {"cache": [decoding.mask], "cross cache": source}
    caches = {str(i.fed_by): masks[i.meaning] for g in graphs for i in g.inputs if i.is_cache}
    for (start, end), label, call in zip(decoding.spans(), labels, calls, strict=True):
        new, is_last = decoding.mask[:, start:end], end == decoding.ends[-1]
        outputs = {name: v for name, v in call.outputs.items() if is_last or name not in caches}
        if last_logits:
            outputs["logits"] = outputs["logits"][:, -1:]
        yield label, kept_outputs(label, outputs, [new, *source], caches)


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


def unrunnable(name: str, cause: str, advice: str = "") -> KilnError:
    return KilnError(
        ErrorCode.UNRUNNABLE_MODEL,
        f"No change to {name} could be checked: {cause}. Make sure that onnxruntime runs the file "
        f"as it is{advice}.",
    )
