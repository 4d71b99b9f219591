"""Find the nodes whose padded tokens nothing reads."""

from functools import cached_property

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.tokens import rows
from onnxkiln_workers.passes.tokens.masked import KeyMasking, PaddingMask
from onnxkiln_workers.passes.tokens.picks import Pick, pick_by
from onnxkiln_workers.passes.tokens.places import FIRST, Place, place_after

# Tokens leave the first axes for a rotation or a bias, which take far fewer nodes.
_MAX_STEPS = 24


class Skippable:
    def __init__(self, padding: PaddingMask, maskings: dict[ir.Node, KeyMasking]) -> None:
        self.padding, self.maskings = padding, maskings
        # The token-wise nodes that may skip padding, with their inputs' token axes.
        self.axes: dict[ir.Node, dict[int, int]] = {}
        # Nodes that hand padded tokens on in another layout, to be dropped later.
        self.carriers: set[ir.Node] = set()
        # These may take a padded token, which has to be ruled out at run time.
        self.picks: list[Pick] = []
        self._unread: dict[tuple[ir.Node, Place], bool] = {}
        facts = padding.facts
        for node in filter(self._holds_tokens, reversed(facts.model.graph)):
            uses = (use for value in node.outputs for use in value.uses())
            if not all(self._does_without(*use) for use in uses) or padding.is_marked_by(node):
                continue
            if axes := rows.token_axes(facts, node):
                self.axes[node] = axes

    def _does_without(
        self, reader: ir.Node, index: int, place: Place = FIRST, steps: int = 0
    ) -> bool:
        padding, facts = self.padding, self.padding.facts
        value = reader.inputs[index]
        if reader in self.maskings and index in (1, 2):
            # A padded query that sees no key reads every value, unless its row is computed whole.
            query = reader.inputs[0]
            return place == _place_in(facts, value) and (
                not self.maskings[reader].may_mask_all_keys
                or (facts.shape(query) or ())[-2] == 1
                or self._does_without(reader, 0, _place_in(facts, query), steps)
            )
        if nodes.kind(reader) == "Shape" or padding.overwrites(reader, index, place):
            return True
        is_first = place == FIRST and padding.has_tokens(value)
        if is_first and self._ignores_padding(reader, index):
            return True
        after = place_after(facts, reader, index, place, padding.shape[0])
        if after is None or (is_first and after == FIRST and rows.token_axes(facts, reader)):
            return False
        if (reader, after) not in self._unread:
            self._unread[reader, after] = steps < _MAX_STEPS and all(
                not result.is_graph_output()
                and all(self._does_without(*use, after, steps + 1) for use in result.uses())
                for result in reader.outputs
            )
            if self._unread[reader, after]:
                self.carriers.add(reader)
        return self._unread[reader, after]

    def _holds_tokens(self, node: ir.Node) -> bool:
        padding = self.padding
        return all(
            padding.has_tokens(value) and padding.facts.dtype(value) in nodes.FLOATS
            for value in node.outputs
        )

    def _ignores_padding(self, reader: ir.Node, index: int) -> bool:
        facts = self.padding.facts
        if (pick := pick_by(facts, reader, index)) and pick.indices not in self._from_activations:
            self.picks += [] if pick in self.picks else [pick]
            return True
        return (
            self.axes.get(reader, {}).get(index) == rows.TOKENS
            or rows.picked_token(facts, reader, index) == 0
            or self.padding.ignores(reader, index)
        )

    @cached_property
    def _from_activations(self) -> set[ir.Value | None]:
        """The values that are not known before the tokens are packed."""
        found = set[ir.Value | None]()
        for node in self.padding.facts.model.graph:
            if self._holds_tokens(node) or any(nodes.subgraphs(node)) or found & {*node.inputs}:
                found.update(node.outputs)
        return found


def _place_in(facts: Facts, operand: ir.Value | None) -> Place:
    """Of an attention's query, key or value, which may have its heads before its tokens."""
    return Place(0, facts.rank(operand) - 2)
