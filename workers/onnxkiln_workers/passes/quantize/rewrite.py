"""Replace the nodes that read a weight by ones that read its codes."""

from collections.abc import Callable, Mapping
from functools import partial

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building
from onnxkiln_workers.passes.quantize.encoding import Encoded
from onnxkiln_workers.passes.quantize.experts import EncodedExperts, Experts, QuantizedExperts
from onnxkiln_workers.passes.quantize.folding import fold_divisors
from onnxkiln_workers.passes.quantize.projections import Projections, groups_of
from onnxkiln_workers.passes.quantize.stored import Stored
from onnxkiln_workers.passes.quantize.weights import Weight
from onnxkiln_workers.targets import CPU, Target

# The graph input that says which of the switched replacements is on.
SWITCH = "kiln_switch"
_FLOAT = ir.DataType.FLOAT
_ROUNDED = {"Gather": (0,), nodes.MOE: (0, 1, 2, 4)}  # operands; a product has two

_Rebuild = Callable[[ir.Node, NodeBuilder], ir.Value]


def quantize(
    model: ir.Model,
    encoded: Mapping[Weight | Experts, Encoded | EncodedExperts],
    switches: Mapping[Weight | Experts, int] | None = None,
    target: Target = CPU,
) -> None:
    """With `switches`, each weight is quantized only in the runs that give its number."""
    with building(model, NodeBuilder) as builders:
        main, matrices = builders[0], dict[Weight, Encoded]()
        rebuilds: dict[Weight | Experts, _Rebuild] = {}
        for weight, codes in encoded.items():
            if isinstance(codes, EncodedExperts):
                rebuilds[weight] = QuantizedExperts(main, codes, target).read
            elif isinstance(weight, Weight):
                matrices[weight] = codes
        # A switch must change one node, and leave its neighbours as they are.
        matrices = matrices if switches is not None else fold_divisors(main, matrices)
        joined: dict[ir.Node, Projections] = {}
        for group in [[each] for each in matrices] if switches is not None else groups_of(matrices):
            projections = Projections(main, {each: matrices[each] for each in group}, target)
            products = [product for each in group for product in each.products]
            if len(group) > 1 or (switches is None and _takes_its_bias(group[0], matrices)):
                joined |= dict.fromkeys(products, projections)
            else:
                rebuilds[group[0]] = partial(_read, projections.stored)
        _replace_readers(builders, rebuilds, switches)
        _replace_joined(builders, joined)


def _takes_its_bias(weight: Weight, encoded: Mapping[Weight, Encoded]) -> bool:
    """The session does not move an Add into an integer product, as it does into MatMulNBits."""
    is_plain = not weight.lookups and len(weight.products) == 1
    return encoded[weight].is_static and is_plain and nodes.kind(weight.products[0]) == "MatMul"


def _read(stored: Stored, node: ir.Node, builder: NodeBuilder) -> ir.Value:
    first, second, *bias = nodes.operands(node)
    if nodes.kind(node) == "Gather":
        return stored.look_up(builder, second)
    return stored.times(builder, first, bias[0] if bias else None)


def _replace_joined(builders: list[NodeBuilder], joined: Mapping[ir.Node, Projections]) -> None:
    for builder in builders:
        done: set[tuple[Projections, ir.Value | None]] = set()
        for node in filter(joined.__contains__, builder.find("MatMul")):
            if (call := (joined[node], node.inputs[0])) not in done:
                done.add(call)
                for old, new in joined[node].replacements(builder, node).items():
                    new.type, new.shape = old.type, old.shape
                    builder.replace(old, new)


def imitate_half(model: ir.Model, switches: Mapping[Weight | Experts, int]) -> None:
    """In the runs that give its number, a weight and its activations are rounded to fp16."""
    with building(model, NodeBuilder) as builders:
        _replace_readers(builders, dict.fromkeys(switches, _on_rounded_operands), switches)


def _replace_readers(
    builders: list[NodeBuilder],
    rebuilds: Mapping[Weight | Experts, _Rebuild],
    switches: Mapping[Weight | Experts, int] | None,
) -> None:
    owners = {node: weight for weight in rebuilds for node in (*weight.products, *weight.lookups)}
    for builder in builders:
        for node in filter(
            owners.__contains__, builder.find("MatMul", "Gemm", "Gather", nodes.MOE)
        ):
            rebuild, old = partial(rebuilds[owners[node]], node), node.outputs[0]
            if switches is None:
                new = rebuild(builder)
            else:
                new = switched(builder, node, rebuild, switches[owners[node]])
            new.type, new.shape = old.type, old.shape
            builder.replace(old, new)


def switched(
    builder: NodeBuilder, node: ir.Node, rebuild: Callable[[NodeBuilder], ir.Value], number: int
) -> ir.Value:
    """The rebuilt node's result in the runs that give this number, and else its own."""
    inputs = builder.model.graph.inputs
    if inputs[-1].name != SWITCH:
        inputs.append(ir.val(SWITCH, ir.DataType.INT64, [1]))
    is_on = builder.op("Equal", inputs[-1], builder.ints(number))
    off = builder.subgraph(
        lambda inner: inner.op(nodes.kind(node), *node.inputs, **node.attributes)
    )
    return builder.op("If", is_on, then_branch=builder.subgraph(rebuild), else_branch=off)


def _on_rounded_operands(node: ir.Node, builder: NodeBuilder) -> ir.Value:
    """The node again, with its activations and weights rounded to fp16."""
    operands = list(node.inputs)
    for index in _ROUNDED.get(nodes.kind(node), (0, 1)):
        half = builder.op("Cast", operands[index], to=int(ir.DataType.FLOAT16))
        # The session would drop two Casts that meet.
        same = builder.op("Reshape", half, builder.op("Shape", operands[index]))
        operands[index] = builder.op("Cast", same, to=int(_FLOAT))
    return builder.op(nodes.kind(node), *operands, **node.attributes)
