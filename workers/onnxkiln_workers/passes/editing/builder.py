"""The passes' node builder: it also builds from sizes and layouts, and keeps `Facts` current."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial, reduce

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, layout, nodes
from onnxkiln_workers.passes.analysis.dims import Dim, Shape
from onnxkiln_workers.passes.analysis.facts import Facts, forget_facts
from onnxkiln_workers.passes.analysis.layout import Layout, View
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building


class UnreadableSize(Exception):
    """A size that the graph holds nowhere from which a node could read it."""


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
        self.facts = facts

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self.facts.dtype(value) == dtype else self.op("Cast", value, to=int(dtype))

    def slice(self, value: ir.Value, axis: int, start: Dim, end: Dim, step: int = 1) -> ir.Value:
        bounds = self.vector([start]), self.vector([end]), self.ints(axis), self.ints(step)
        return self.op("Slice", value, *bounds)

    def vector(self, entries: Sequence[Dim]) -> ir.Value:
        """These sizes as an int64 vector, read from the graph's inputs wherever possible."""
        if (fixed := dims.static(entries)) is not None:
            return self.ints(*fixed)
        if len(entries) > 1:
            return self.op("Concat", *(self.vector([entry]) for entry in entries), axis=0)
        summands = []
        for monomial, times in dims.terms(entries[0]):
            factors = [self._read(name) for name in monomial]
            factors += [self.ints(times)] if times != 1 or not factors else []
            summands.append(reduce(lambda a, b: self.op("Mul", a, b), factors))
        return reduce(lambda a, b: self.op("Add", a, b), summands)

    def reads_from_inputs(self, entries: Sequence[Dim]) -> bool:
        return all(dims.symbols(entry) <= self._input_axes.keys() for entry in entries)

    def reshape(self, value: ir.Value, source: Shape, target: Shape) -> ir.Value:
        if source == target:
            return value
        entries = constant_target(source, target) or target
        return self.op("Reshape", value, self.vector(entries))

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

    def broadcast_to(self, value: ir.Value, shape: Shape) -> ir.Value:
        """Broadcast the value against this shape, unless it is certain to cover it already."""
        covers = all(
            wanted in (1, own)
            for own, wanted in zip(self.facts.shape(value) or (), shape, strict=True)
        )
        if covers and not self.facts.symbols.assumptions:
            return value
        return self.op("Expand", value, self.vector(shape))

    def detach_shape_readers(self, value: ir.Value) -> None:
        """Let nodes that read only the value's shape do without the value."""
        for reader in value.consumers():
            sizes = self.facts.sizes(reader.outputs[0])
            if nodes.kind(reader) != "Shape" or sizes is None or not reader.outputs[0].uses():
                continue
            sources = (
                self.facts.origins.get(name) for size in sizes for name in dims.symbols(size)
            )
            if not any(origin and origin[0] is value for origin in sources):
                self.replace(reader.outputs[0], self.vector(sizes))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        if old is new:
            return
        for name in dims.symbols(sum((*(self.facts.shape(old) or ()), 0))):
            origin = self.facts.origins.get(name)
            if origin is not None and origin[0] is old:
                self.facts.origins[name] = (new, *origin[1:])
        if self.facts.of(new).shape is None:
            self.facts.record(new, self.facts.of(old))
        super().replace(old, new)

    def _insert(self, node: ir.Node) -> None:
        super()._insert(node)
        self.facts.visit(node)
        forget_facts(self.model)

    def _read(self, name: str) -> ir.Value:
        if name in self._input_axes:
            value, index = self._input_axes[name]
            return self.op("Gather", self.op("Shape", value), self.ints(index))
        if name not in self.facts.origins:
            raise UnreadableSize(name)
        value, index, is_element = self.facts.origins[name]
        if not is_element:
            return self.op("Gather", self.op("Shape", value), self.ints(index))
        entries = self.op("Reshape", self.cast(value, ir.DataType.INT64), self.ints(-1))
        return self.op("Gather", entries, self.ints(index))

    @cached_property
    def _input_axes(self) -> dict[str, tuple[ir.Value, int]]:
        """An axis for each symbol, on an input that this graph itself reads.

        A merged decoder is fed placeholders for the inputs of the branch that is not taken, and
        their sizes are not what their names say.
        """
        read = {value for node in self.graph for value in nodes.operands(node)}
        found: dict[str, tuple[ir.Value, int]] = {}
        for value in self.model.graph.inputs:
            for axis, size in enumerate(self.facts.shape(value) or () if value in read else ()):
                if name := dims.lone_symbol(size):
                    found.setdefault(name, (value, axis))
        return found


def constant_target(source: Shape, target: Shape) -> tuple[int, ...] | None:
    """A Reshape target without symbols: 0 copies a size, and one -1 takes what is left."""
    entries = tuple(
        size if isinstance(size, int) else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(target)
    )
    return entries if entries.count(-1) <= 1 and 0 not in target else None
