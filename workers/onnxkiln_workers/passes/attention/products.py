"""The two matrix products of a block, as MatMul or as Einsum."""

from collections.abc import Hashable, Mapping, Sequence

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import layout, nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.analysis.layout import Axis, Run, View
from onnxkiln_workers.passes.attention.block import Refusal

PRODUCTS = ("MatMul", "Einsum")
UNKNOWN_SHAPES = "The shapes of its queries, keys and values could not be worked out."
OTHER_AXIS = "Its Softmax runs over another axis than the keys."

Letters = Sequence[Hashable]


def split_scores(facts: Facts, scores: View, keys: Axis) -> tuple[View, View, Axis]:
    """The query, the key and their channels, from the layout of their product."""
    node = scores.value.producer()
    assert node is not None
    *inputs, output = _letters(facts, node)
    axes = dict(zip(output, scores.layout, strict=True))
    channels = _new_axis(facts, nodes.operands(node)[0], inputs[0], axes)
    left, right = (
        _view(facts, value, letters, axes)
        for value, letters in zip(nodes.operands(node), inputs, strict=True)
    )
    is_swapped = set(layout.leaves(keys)) & set(layout.order(left.layout))
    query, key = (right, left) if is_swapped else (left, right)
    if set(layout.leaves(keys)) & set(layout.order(query.layout)):
        raise Refusal(OTHER_AXIS)
    return query, key, channels


def weigh_values(facts: Facts, weights: View, node: ir.Node, keys: Axis) -> tuple[View, View, Axis]:
    """The values, the result and their channels, from the layout of the probabilities."""
    *inputs, output = _letters(facts, node)
    side = node.inputs.index(weights.value)
    value, letters = nodes.operands(node)[1 - side], inputs[1 - side]
    axes = dict(zip(inputs[side], weights.layout, strict=True))
    summed = [axis for letter, axis in axes.items() if letter not in output]
    if layout.order(summed) != layout.leaves(keys):
        raise Refusal(OTHER_AXIS)
    channels = _new_axis(facts, value, letters, axes)
    return _view(facts, value, letters, axes), _view(facts, node.outputs[0], output, axes), channels


def _letters(facts: Facts, node: ir.Node) -> tuple[Letters, Letters, Letters]:
    """The product in Einstein's notation."""
    ranks = [facts.rank(value) for value in (*node.inputs, *node.outputs)]
    if len(ranks) != 3 or min(ranks) < 2:
        raise Refusal(UNKNOWN_SHAPES)
    result = nodes.einsum_labels(node, ranks[:2])
    if result is None or any(len(set(word)) != len(word) for word in result):
        raise Refusal("Its Einsum is not a plain matrix product with an explicit output.")
    return result[0], result[1], result[2]


def _new_axis(facts: Facts, value: ir.Value, letters: Letters, axes: dict[Hashable, Axis]) -> Axis:
    """Give the one letter that has no axis yet a run of its own."""
    sizes = dict(zip(letters, facts.shape(value) or (), strict=True))
    new = [letter for letter in letters if letter not in axes]
    axes.update({letter: (Run(sizes[letter]),) for letter in new})
    if not new or any(sizes[letter] != 1 for letter in new[:-1]):
        raise Refusal("Its products do not sum over one axis of channels.")
    return axes[new[-1]]


def _view(facts: Facts, value: ir.Value, letters: Letters, axes: Mapping[Hashable, Axis]) -> View:
    if not all(letter in axes for letter in letters):
        raise Refusal("Its products do not sum over one axis of channels.")
    found = layout.broadcast_from(tuple(axes[letter] for letter in letters), facts.shape(value))
    if found is None:
        raise Refusal(UNKNOWN_SHAPES)
    return View(value, found)
