"""The passes' node builder: it also builds from sizes and layouts, and keeps `Facts` current."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import NamedTuple

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, layout, nodes
from onnxkiln_workers.passes.analysis.dims import Dim, Shape
from onnxkiln_workers.passes.analysis.facts import Facts, forget_facts
from onnxkiln_workers.passes.analysis.layout import Layout, View
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building


class UnreadableSize(Exception):
    """A size that the graph holds nowhere from which a node could read it."""


class Size(NamedTuple):
    """An axis's size at any feed, and a vector of one entry that holds it."""

    dim: Dim
    value: ir.Value


def editing(facts: Facts) -> AbstractContextManager[list[Builder]]:
    return building(facts.model, partial(Builder, facts))


class Builder(NodeBuilder):
    def __init__(
        self,
        facts: Facts,
        model: ir.Model,
        graph: ir.Graph,
        branch: str | None,
        names: Iterator[str],
    ) -> None:
        super().__init__(model, graph, branch, names)
        self.facts, self.certain = facts, facts.certain
        self._tables = dict.fromkeys((facts, facts.certain))
        self._detached: set[ir.Value] = set()
        self._sizes: dict[Dim, Size] = {}
        self._axes: dict[Facts, dict[str, tuple[ir.Value, int]]] = {}

    def find(self, *kinds: str) -> Iterator[ir.Node]:
        with self.certain.inside(self.graph):
            yield from super().find(*kinds)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self.facts.dtype(value) == dtype else self.op("Cast", value, to=int(dtype))

    def slice(self, value: ir.Value, axis: int, start: Dim, end: Dim, step: int = 1) -> ir.Value:
        bounds = self.vector([start]), self.vector([end]), self.ints(axis), self.ints(step)
        return self.op("Slice", value, *bounds)

    def vector(self, entries: Sequence[Dim], facts: Facts | None = None) -> ir.Value:
        """These sizes as an int64 vector, read from the graph's inputs wherever possible."""
        if (fixed := dims.static(entries)) is not None:
            return self.ints(*fixed)
        if len(entries) > 1:
            return self.op("Concat", *(self.vector([entry], facts) for entry in entries), axis=0)
        summands = []
        for monomial, times in dims.terms(entries[0]):
            factors = [self._read(name, facts or self.facts) for name in monomial]
            factors += [self.ints(times)] if times != 1 or not factors else []
            summands.append(reduce(lambda a, b: self.op("Mul", a, b), factors))
        return reduce(lambda a, b: self.op("Add", a, b), summands)

    def reads_from_inputs(self, entries: Iterable[Dim]) -> bool:
        """Of sizes from the certain facts."""
        known = self._input_axes(self.certain).keys()
        return all(dims.symbols(entry) <= known for entry in entries)

    def size(self, value: ir.Value, axis: int) -> Size:
        """Read off the value itself, or off one that certainly has that size too."""
        shape = self.certain.shape(value)
        dim = shape[axis] if shape else self.certain.symbols.size(value, axis)
        if isinstance(dim, int):
            return Size(dim, self.ints(dim))
        if dim not in self._sizes:
            self._sizes[dim] = Size(
                dim, self.op("Gather", self.op("Shape", value), self.ints(axis))
            )
        return self._sizes[dim]

    def broadcast_size(self, *sizes: Size) -> Size:
        """Of axes that meet in a broadcast."""
        dim = self.certain.symbols.broadcast(size.dim for size in sizes)
        if own := [size for size in sizes if size.dim == dim]:
            return own[0]
        values = dict.fromkeys(size.value for size in sizes if size.dim != 1)
        return Size(dim, self.op("Max", *values))

    def expand(self, value: ir.Value, sizes: Sequence[Size | None]) -> ir.Value:
        """Broadcast the value's axes to these sizes, unless it certainly has them."""
        wanted = [
            None if size is None or size.dim == self.size(value, axis).dim else size.value
            for axis, size in enumerate(sizes)
        ]
        if not any(wanted):
            return value
        target = self.op("Concat", *(each or self.ints(1) for each in wanted), axis=0)
        return self.op("Expand", value, target)

    def reshape(self, value: ir.Value, source: Shape, target: Shape) -> ir.Value:
        """Sizes are read off the value where it has them, as they may only be assumed equal."""
        if source == target:
            return value
        unused = {axis: size for axis, size in enumerate(source) if not isinstance(size, int)}
        origins = []
        for size in target:
            origins.append(next((axis for axis, own in unused.items() if own == size), None))
            unused.pop(origins[-1], None)  # type: ignore[arg-type]
        entries = [
            size if isinstance(size, int) else 0 if origin == axis else -1
            for axis, (size, origin) in enumerate(zip(target, origins, strict=True))
        ]
        if entries.count(-1) <= 1 and 0 not in target:
            return self.op("Reshape", value, self.ints(*entries))
        parts = [
            self._derived(value, source, size) if origin is None else self.size(value, origin).value
            for size, origin in zip(target, origins, strict=True)
        ]
        return self.op("Reshape", value, self.op("Concat", *parts, axis=0))

    def arrange(self, view: View, target: Layout) -> ir.Value:
        """The view's elements in another layout of the same runs, by the fewest nodes."""
        value, shape = view.value, layout.sizes(view.layout)
        have, want = layout.order(view.layout), layout.order(target)
        assert set(have) == set(want)
        if have != want:
            # Runs that stay neighbours, on one axis on both sides, move as one.
            homes = [
                {run: i for i, axis in enumerate(side) for run in layout.leaves(axis)}
                for side in (view.layout, target)
            ]
            blocks: list[list[layout.Run]] = []
            for run in have:
                last = blocks[-1][-1] if blocks else None
                follows = last is not None and want.index(run) == want.index(last) + 1
                if last and follows and all(home[run] == home[last] for home in homes):
                    blocks[-1].append(run)
                else:
                    blocks.append([run])
            perm = sorted(range(len(blocks)), key=lambda i: want.index(blocks[i][0]))
            apart = tuple(map(layout.size, blocks))
            value = self.op("Transpose", self.reshape(value, shape, apart), perm=perm)
            shape = tuple(apart[i] for i in perm)
        return self.reshape(value, shape, layout.sizes(target))

    def spread(self, view: View, target: Layout) -> ir.Value:
        """Like `arrange`, and repeat the elements along the runs that the view lacks."""
        have, want = set(layout.order(view.layout)), layout.order(target)
        if have == set(want):
            return self.arrange(view, target)
        apart = self.arrange(view, tuple((run,) if run in have else () for run in want))
        repeats = self.vector([1 if run in have else run.size for run in want])
        whole = View(self.op("Expand", apart, repeats), tuple((run,) for run in want))
        return self.arrange(whole, target)

    def detach_shape_readers(self, values: Sequence[ir.Value]) -> None:
        """Let nodes that read only these values' shapes do without the values."""
        self._detached.update(values)
        for reader in [reader for value in values for reader in value.consumers()]:
            if nodes.kind(reader) != "Shape" or not reader.outputs[0].uses():
                continue
            for facts in (self.certain, self.facts):
                sizes = facts.sizes(reader.outputs[0])
                names = (name for size in sizes or () for name in dims.symbols(size))
                if sizes is not None and not any(
                    self._is_gone(facts, n) and not self._members(facts, n) for n in names
                ):
                    self.replace(reader.outputs[0], self.vector(sizes, facts))
                    break

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        if old is new:
            return
        for facts in self._tables:
            for name in dims.symbols(sum((*(facts.shape(old) or ()), 0))):
                origin = facts.origins.get(name)
                if origin is not None and origin[0] is old:
                    facts.origins[name] = (new, *origin[1:])
            if facts.of(new).shape is None:
                facts.record(new, facts.of(old))
        super().replace(old, new)

    def _insert(self, node: ir.Node) -> None:
        super()._insert(node)
        for facts in self._tables:
            facts.visit(node)
        forget_facts(self.model)

    def _derived(self, value: ir.Value, shape: Shape, size: Dim) -> ir.Value:
        """A size that is a fixed multiple or part of one of the value's, such as rows x heads."""
        for axis, own in enumerate(shape if not isinstance(size, int) else ()):
            for kind, sides in (("Mul", (size, own)), ("Div", (own, size))):
                if isinstance(times := dims.exact_quotient(*sides), int):
                    return self.op(kind, self.size(value, axis).value, self.ints(times))
        return self.vector([size])

    def _is_gone(self, facts: Facts, name: str) -> bool:
        """Whether the symbol shows only on a value that is to go."""
        origin = facts.origins.get(name)
        return name not in self._input_axes(facts) and (not origin or origin[0] in self._detached)

    def _members(self, facts: Facts, name: str) -> list[Dim]:
        """Of a broadcast size, if they can all be read and it is better read as their largest."""
        members = facts.symbols.members(own := dims.symbol(name))
        names = {each for member in members for each in dims.symbols(member)}
        if own in members or any(self._is_gone(facts, each) for each in names):
            return []
        is_better = names <= self._input_axes(facts).keys() or self._is_gone(facts, name)
        return sorted(members, key=str) if is_better else []

    def _read(self, name: str, facts: Facts) -> ir.Value:
        if name in (axes := self._input_axes(facts)):
            value, index = axes[name]
            return self.op("Gather", self.op("Shape", value), self.ints(index))
        if members := self._members(facts, name):
            return self.op("Max", *(self.vector([member], facts) for member in members))
        if name not in facts.origins:
            raise UnreadableSize(name)
        value, index, is_element = facts.origins[name]
        if not is_element:
            return self.op("Gather", self.op("Shape", value), self.ints(index))
        entries = self.op("Reshape", self.cast(value, ir.DataType.INT64), self.ints(-1))
        return self.op("Gather", entries, self.ints(index))

    def _input_axes(self, facts: Facts) -> dict[str, tuple[ir.Value, int]]:
        """An axis for each symbol, on an input that this graph itself reads.

        A merged decoder is fed placeholders for the inputs of the branch that is not taken.
        """
        if facts not in self._axes:
            read = {value for node in self.graph for value in nodes.operands(node)}
            found = self._axes.setdefault(facts, {})
            for value in self.model.graph.inputs:
                for axis, size in enumerate(facts.shape(value) or () if value in read else ()):
                    if name := dims.lone_symbol(size):
                        found.setdefault(name, (value, axis))
        return self._axes[facts]


def constant_target(source: Shape, target: Shape) -> tuple[int, ...] | None:
    """A Reshape target without symbols: 0 copies a size, and one -1 takes what is left."""
    entries = tuple(
        size if isinstance(size, int) else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(target)
    )
    return entries if entries.count(-1) <= 1 and 0 not in target else None
