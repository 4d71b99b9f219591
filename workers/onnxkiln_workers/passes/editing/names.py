"""Keep apart the input axes that an exporter gave one name, but the graph never brings together.

Optimum gives one name to the length of a speech model's mask and to that of its subsampled states.
Reading one off the other would be silently wrong.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import facts_of
from onnxkiln_workers.passes.analysis.table import PLACEHOLDER


@contextmanager
def separating_dim_names(model: ir.Model) -> Iterator[None]:
    """Rename such axes for the time being. The batch axis is always believed."""
    declared = {value: value.shape for value in model.graph.inputs if value.shape is not None}
    first: dict[str, Hashable] = {}
    reused: dict[tuple[ir.Value, int], str] = {}
    kinds: dict[Hashable, int] = {}
    for value, shape in declared.items():
        # Inputs declared alike in every respect, such as the layers of a cache, count as one.
        kind = kinds.setdefault((value.dtype, str(shape)) if len(shape) > 2 else value, len(kinds))
        for axis, dim in list(enumerate(shape))[1:]:
            name = dim.value if isinstance(dim, ir.SymbolicDim) else None
            if name is None or not name.isidentifier() or PLACEHOLDER.fullmatch(name):
                continue
            if first.setdefault(name, kind) != kind:
                reused[value, axis] = f"{name} {kind}"

    def rename(names: dict[tuple[ir.Value, int], str]) -> None:
        for value, shape in declared.items():
            value.shape = ir.Shape(
                [names.get((value, axis), dim) for axis, dim in enumerate(shape)]
            )

    try:
        if reused:
            rename(reused)
            apart = _never_combined(model, set(reused.values()))
            rename({place: name for place, name in reused.items() if name in apart})
        yield
    finally:
        for value, shape in declared.items():
            value.shape = shape


def _never_combined(model: ir.Model, renamed: set[str]) -> set[str]:
    """Sizes meet in a broadcast, a product or a Concat, or when one is sliced to the other."""
    facts = facts_of(model).assuming_equal_dims()
    sizes = {name: facts.symbols.resolve(size) for name, size in facts.input_dims.items()}
    sliced = {
        pair
        for node in model.graph.all_nodes()
        if nodes.kind(node) == "Slice"
        for pair in zip(
            *(facts.shape(v) or () for v in (node.inputs[0], node.outputs[0])), strict=False
        )
    }
    pairs = {name: (sizes.get(name), sizes.get(name.partition(" ")[0])) for name in renamed}
    return {
        name
        for name, pair in pairs.items()
        if pair[0] != pair[1] and not {pair, pair[::-1]} & sliced
    }
