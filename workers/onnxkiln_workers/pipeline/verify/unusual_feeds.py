"""Feeds that no processor makes, but that the plain graphs take: a build must take them too.

Each is a parity case's call with one change: an axis of 1 beside longer ones, an axis with a size
of its own whatever it is called, or zeros at the padded positions. The plain graph is the
reference, and a feed that it refuses is dropped.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby

import numpy as np

from onnxkiln_workers.contract.errors import one_line
from onnxkiln_workers.exporters.bundle.agreement import Finding, Tensors, compare
from onnxkiln_workers.exporters.bundle.answers import nan_share, reference_of
from onnxkiln_workers.exporters.bundle.cases import Case, Feed, Reference
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph, Input
from onnxkiln_workers.pipeline.runtime.progress import counted
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner, outputs_of
from onnxkiln_workers.pipeline.runtime.sessions import open_session
from onnxkiln_workers.targets import CPU

# Each feed is run twice, and what it shows does not depend on its length.
MAX_LENGTH = 9
Axis = tuple[str, int]  # of an input


def write_unusual_feeds(bundle: Bundle, cases: Sequence[Case]) -> list[str]:
    """Add their references to the bundle, and return the keys."""
    graphs = {graph.file: graph for graph in bundle.manifest.graphs}
    if all(len(graph.inputs) < 2 for graph in graphs.values()):
        return []
    # On the CPU: a GPU does not refuse an index that is out of range.
    runner, keys = GraphRunner(bundle.plain, bundle.manifest.graphs, CPU), list[str]()

    def answer(case: Case) -> Reference | None:
        graph = graphs[str(case.file)]
        try:
            outputs = _as_delivered(bundle, graph, next(runner.run(case)).outputs)
        except MemoryError:
            raise
        except Exception:  # onnxruntime's errors share no other base.
            return None
        reference = reference_of(
            case, outputs, _with_spread_rows(_masks(graph, case.inputs), outputs)
        )
        return None if nan_share(reference) else reference

    feeds = []
    for file, feed in _calls(runner, cases):
        short = _shortened(graphs[file], feed)
        feed = short if answer(Case("", short, file=file)) else feed
        feeds += [Case(name, own, file=file) for name, own in _changes(graphs[file], feed)]
    for reference in filter(None, map(answer, counted(feeds, "unusual feed"))):
        keys.append(f"cases/unusual {len(keys)}")
        bundle.write(keys[-1], reference, Reference)
    return keys


def session_noise(bundle: Bundle, keys: Sequence[str]) -> Iterator[tuple[str, Finding]]:
    """How far a default session is from the graph as written, on each of these cases.

    Mostly that is rounding. But a session rewrites by the axes' names, and may be wrong itself.
    """
    literal = lru_cache(1)(partial(open_session, literal=True))
    graphs = {graph.file: graph for graph in bundle.manifest.graphs}
    for key in keys:
        case, ((_, kept),) = (reference := bundle.reference(key)).case, reference.calls
        if (graph := graphs[str(case.file)]).draws_random:
            continue
        try:
            found = outputs_of(literal(bundle.plain / graph.file), case.inputs)
        except MemoryError:
            raise
        except Exception as error:
            yield key, Finding(None, one_line(error))
            continue
        found = _as_delivered(bundle, graph, found)
        yield from (
            (key, compare(found[n], own.expected)) for n, own in kept.items() if own.expected
        )


def _as_delivered(bundle: Bundle, graph: Graph, outputs: Tensors) -> Tensors:
    if bundle.manifest.last_logits and graph.logits:
        return outputs | {graph.logits: outputs[graph.logits][:, -1:]}
    return outputs


def _with_spread_rows(masks: list[np.ndarray], outputs: Tensors) -> list[np.ndarray]:
    """A mask of one row marks the padding of every row."""
    counts = {len(value) for value in outputs.values() if value.ndim > 1}
    return masks + [mask.repeat(count, 0) for mask in masks if len(mask) == 1 for count in counts]


def _calls(runner: GraphRunner, cases: Sequence[Case]) -> Iterator[tuple[str, Feed]]:
    """Of the most telling case that each graph runs. A long prompt says no more than the last step.

    A pass may cure the plain graph's fault, so parity need not name it.
    """
    for _, own in groupby(cases, lambda case: case.file):
        for case in sorted(own, key=_merit, reverse=True):
            try:
                calls = [(call.file, call.feed) for call in runner.run(case)]
            except MemoryError:
                raise
            except Exception:  # onnxruntime's errors share no other base.
                continue
            first = calls[: 2 * bool(case.inputs)][: len(calls) - 1]
            yield from [*(call for call in first if not _reads_an_empty_cache(call[1])), calls[-1]]
            break


def _reads_an_empty_cache(feed: Feed) -> bool:
    """onnxruntime appends to one of any shape, and a fused operator needs the batch's rows."""
    is_empty = any(isinstance(value, np.ndarray) and not value.size for value in feed.values())
    return is_empty and "use_cache_branch" not in feed


def _merit(case: Case) -> tuple[bool, bool, bool]:
    """A batch; a cache that is not empty; and padding with which every query sees a key."""
    arrays = [*case.inputs.values(), *([case.decoding.mask] if case.decoding else [])]
    batches = [each for each in arrays if isinstance(each, np.ndarray) and each.shape[:1] > (1,)]
    masks = [each for each in batches if each.ndim == 2 and np.isin(each, (0, 1)).all()]
    is_padded = any(each[:, 0].all() and not each.all() for each in masks)
    return bool(batches), all(each.size for each in batches), is_padded


def _free_axes(inputs: Sequence[Input], feed: Feed) -> dict[Axis, int]:
    """With their sizes, where those can shrink."""
    return {
        (item.name, axis): size
        for item in inputs
        if isinstance(value := feed.get(item.name), np.ndarray) and value.size
        for axis, (declared, size) in enumerate(zip(item.dims, value.shape, strict=False))
        if size > 1 and not isinstance(declared, int)
    }


def _resized(feed: Feed, sizes: dict[Axis, int]) -> Feed:
    """Evenly spaced entries, which keep a mask's pattern. A lone row is the last, most padded."""
    feed = dict(feed)
    for (name, axis), size in sizes.items():
        last = feed[name].shape[axis] - 1
        picks = [last] if (axis, size) == (0, 1) else np.linspace(0, last, size).astype(int)
        feed[name] = feed[name].take(picks, axis)
    return feed


def _shortened(graph: Graph, feed: Feed) -> Feed:
    if any(item.is_cache for item in graph.inputs):
        return feed
    free = _free_axes(graph.inputs, feed)
    return _resized(feed, {axis: MAX_LENGTH for axis, size in free.items() if size > MAX_LENGTH})


def _changes(graph: Graph, feed: Feed) -> Iterator[tuple[str, Feed]]:
    free, seen = _free_axes(graph.inputs, feed), set()
    # The layers of a cache change together.
    owners = {item.name: item.meaning if item.is_cache else item.name for item in graph.inputs}
    groups: dict[tuple[str, int], list[Axis]] = {}
    for name, axis in free:
        groups.setdefault((owners[name], axis), []).append((name, axis))
    for (owner, axis), own in groups.items():
        size = free[own[0]]
        others = [each for each in free if free[each] == size and each not in own]
        for new in (1, size - 1):
            for axes, mine, theirs in ((own, new, size), (others, size, new)):
                if axes and (key := (frozenset(axes), new)) not in seen:
                    seen.add(key)
                    name = f"{owner} with {mine} on axis {axis}, where others have {theirs}"
                    yield name, _resized(feed, dict.fromkeys(axes, new))
    for mask in _masks(graph, feed):
        features = {
            name: value
            for name, value in feed.items()
            if isinstance(value, np.ndarray) and value.dtype.kind == "f"
            if value.ndim == 3 and value.shape[:2] == mask.shape
        }
        # A mask may mark the tokens, or the padding.
        for marker in (0, 1) if features and mask.any() and not mask.all() else ():
            kept = (mask != marker)[..., None]
            zeroed = {name: value * kept for name, value in features.items()}
            yield f"zeros where the mask is {marker}", feed | zeroed


def _masks(graph: Graph, feed: Feed) -> list[np.ndarray]:
    masks = (
        feed.get(item.name) for item in graph.inputs if item.meaning in ("mask", "encoder mask")
    )
    return [mask for mask in masks if isinstance(mask, np.ndarray) and mask.ndim == 2]
