"""Remove each Expand whose work a later broadcast does anyway.

    before                                after
    Add(Cast(Expand(x, shape)), y)        Add(Cast(x), y)

Element-wise operators commute with broadcasting, so the copies that an Expand makes can be left
unmade until an operator's result has its full shape without them. Where some reader does need
them, the Expand moves down to that reader, and the operators on the way work on less data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from onnxkiln_workers.contract.graphs import EXPANDS_REMOVED, ExpandDecision
from onnxkiln_workers.passes.analysis import dims, nodes, shape_rules
from onnxkiln_workers.passes.analysis.dims import Shape
from onnxkiln_workers.passes.analysis.facts import Facts, facts_of
from onnxkiln_workers.passes.analysis.table import Fact
from onnxkiln_workers.passes.editing.builder import Builder, editing
from onnxkiln_workers.passes.options import Outcome, PassOptions

# A residual stream is element-wise from end to end; an Expand is absorbed long before.
MAX_FOLLOWED = 64


@dataclass
class Downstream:
    """What happens downstream if some readers of an Expand get its input instead."""

    smaller: dict[ir.Value, Shape] = field(default_factory=dict)
    absorbed_by: list[ir.Node] = field(default_factory=list)
    # Values that are needed at full size, each with the reason.
    needed: dict[ir.Value, str] = field(default_factory=dict)


@dataclass
class _Annotations:
    """What the file says of shapes, as far as one run of the pass believes it."""

    facts: Facts

    def shape(self, expand: ir.Node, value: ir.Value) -> Shape | None:
        """The value's annotated shape, where the Expand's target is data that only it can tell.

        Annotations never overrule what the graph computes, and those on a target with a default
        describe the default alone.
        """
        facts = self.facts
        target, derived = expand.inputs[1], facts.shape(value)
        sizes = facts.sizes(target)
        is_fed = sizes is None or any(map(dims.is_data, sizes))
        declared = facts.declared(value)
        if not is_fed or declared is None or _has_default(target):
            return None
        if derived is not None and len(derived) != len(declared):
            return None
        return None if self._misnamed & {str(dim) for dim in value.shape or ()} else declared

    @cached_property
    def _misnamed(self) -> set[str]:
        """The inputs' dimension names that are also written on a size known to be another."""
        facts = self.facts
        return {
            str(name)
            for node in facts.model.graph.all_nodes()
            for value in node.outputs
            for name, size in zip(value.shape or (), facts.shape(value) or (), strict=False)
            if facts.input_dims.get(str(name), size) != size
            and dims.symbols(size) <= facts.symbols.of_inputs.keys()
        }


def remove_expands(model: ir.Model, options: PassOptions) -> Outcome:
    outcome = Outcome()
    if not nodes.holds(model, "Expand"):
        return outcome
    annotations = _Annotations(facts_of(model))
    with editing(annotations.facts) as builders:
        for builder in builders:
            for expand in builder.find("Expand"):
                change, reason = _decide(builder, annotations, expand)
                outcome.changes[change] += bool(change)
                outcome.expands.append(
                    ExpandDecision(
                        name=nodes.label(expand),
                        branch=builder.branch,
                        removed=change == EXPANDS_REMOVED,
                        reason=reason,
                    )
                )
    return outcome


def _decide(builder: Builder, annotations: _Annotations, expand: ir.Node) -> tuple[str, str]:
    """Rewrite around one Expand; what changed, if anything, and why."""
    facts, source, result = builder.facts, nodes.operands(expand)[0], expand.outputs[0]
    small = facts.shape(source)
    if small is None:
        return "", "The shape of its input is not known."
    if small in (facts.shape(result), annotations.shape(expand, result)):
        builder.replace(result, source)
        return EXPANDS_REMOVED, "Its input already has the target shape."

    whole = _follow(annotations, expand, small, result.consumers())
    if not whole.needed:
        _shrink(facts, whole)
        builder.replace(result, source)
        kinds = " and ".join(sorted({node.op_type for node in whole.absorbed_by}))
        return EXPANDS_REMOVED, f"{kinds or 'Nothing'} broadcasts to the same shape."

    change = ""
    for reader in result.consumers():
        if not (part := _follow(annotations, expand, small, [reader], alone=True)).needed:
            _shrink(facts, part)
            for index in (i for i, value in enumerate(reader.inputs) if value is result):
                reader.replace_input_with(index, source)
            change = "Expands bypassed for some readers"
    (last, reason), *others = whole.needed.items()
    if not change and not others and _move_down(facts, expand, whole, last):
        change = "Expands moved down"
    return change, reason


def _follow(
    annotations: _Annotations,
    expand: ir.Node,
    small: Shape,
    first: Sequence[ir.Node],
    alone: bool = False,
) -> Downstream:
    facts, result = annotations.facts, expand.outputs[0]
    downstream = Downstream({result: small})
    if result.is_graph_output() and not alone:
        downstream.needed[result] = "It is an output of the graph."
    # A node is visited again whenever another of its operands shrinks.
    pending = [(reader, result) for reader in first]
    verdicts: dict[ir.Node, bool] = {}
    full = {result: annotated} if (annotated := annotations.shape(expand, result)) else {}
    while pending:
        reader, value = pending.pop(0)
        if alone and reader not in first and result in reader.inputs:
            downstream.needed[value] = "It meets the expanded value again."
            continue
        output = reader.outputs[0]
        shape = _shape_with(facts, reader, downstream.smaller)
        if shape is None or len(downstream.smaller) > MAX_FOLLOWED:
            downstream.needed.setdefault(value, f"{reader.op_type} needs its input at full size.")
            continue
        if full and (follows := _shape_with(facts, reader, full)) is not None:
            full[output] = follows
        known = facts.shape(output), full.get(output), annotations.shape(expand, output)
        verdicts[reader] = shape in known
        if not verdicts[reader] and downstream.smaller.get(output) != shape:
            downstream.smaller[output] = shape
            pending += [(later, output) for later in output.consumers()]
            if output.is_graph_output():
                downstream.needed[output] = (
                    f"Without it, the output of {reader.op_type} is not shown to keep its shape."
                )
    downstream.absorbed_by = [node for node, absorbs in verdicts.items() if absorbs]
    return downstream


def _shape_with(facts: Facts, node: ir.Node, smaller: dict[ir.Value, Shape]) -> Shape | None:
    """The node's result shape on smaller operands, if broadcasting it gives the old result."""
    kind, inputs = nodes.kind(node), nodes.operands(node)
    shapes = [smaller.get(value, facts.shape(value)) for value in inputs]
    if kind in nodes.UNARY or kind == "Clip":
        return shapes[0]
    if kind == "PRelu":  # only the slope broadcasts
        return None if inputs[0] in smaller else shapes[0]
    if kind in nodes.BROADCASTING and facts.opset >= 8:
        return shape_rules.broadcast(facts, shapes)
    if kind not in ("Gather", "MatMul") or shapes[0] is None or shapes[1] is None:
        return None
    left, right = shapes[0], shapes[1]
    if kind == "Gather":  # an embedding lookup is element-wise in its indices
        is_lookup = inputs[0] not in smaller and nodes.attribute(node, "axis", 0) == 0
        return right + left[1:] if is_lookup else None
    matrices = [(facts.shape(value) or ())[-2:] for value in inputs]
    if [left[-2:], right[-2:]] != matrices or min(len(left), len(right)) < 2:
        return None
    return (*(shape_rules.broadcast(facts, [left[:-2], right[:-2]]) or ()), left[-2], right[-1])


def _has_default(value: ir.Value | None) -> bool:
    pending, seen = [value], set()
    while pending:
        if (current := pending.pop()) is None or current in seen:
            continue
        seen.add(current)
        if current.is_graph_input() and current.is_initializer():
            return True
        if (node := current.producer()) is not None:
            pending += node.inputs
    return False


def _shrink(facts: Facts, downstream: Downstream) -> None:
    for value, shape in list(downstream.smaller.items())[1:]:
        value.shape = None
        facts.record(value, Fact(facts.dtype(value), shape))


def _move_down(facts: Facts, expand: ir.Node, downstream: Downstream, last: ir.Value) -> bool:
    """Let the Expand follow `last`, the one value that is needed at full size."""
    result, graph, producer = expand.outputs[0], expand.graph, last.producer()
    passed = [value.producer() for value in list(downstream.smaller)[1:]]
    if graph is None or producer is None or last is result or last.is_graph_output():
        return False
    if any(nodes.kind(node) in ("Gather", "MatMul") for node in passed):
        return False
    if producer.graph is not graph or any(reader in passed for reader in last.consumers()):
        return False
    full = facts.of(last)
    _shrink(facts, downstream)
    result.replace_all_uses_with(nodes.operands(expand)[0])
    last.replace_all_uses_with(result)
    expand.replace_input_with(0, last)
    result.type = result.shape = None
    facts.record(result, Fact(full.dtype, full.shape))
    graph.remove(expand)
    graph.insert_after(producer, expand)
    return True
