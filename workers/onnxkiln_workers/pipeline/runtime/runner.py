"""Run a case through a folder's graphs, wired together as the bundle's manifest says."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding, Feed
from onnxkiln_workers.exporters.bundle.manifest import Graph, Input, Role
from onnxkiln_workers.pipeline.runtime.binding import run_once
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph, save_graph
from onnxkiln_workers.pipeline.runtime.other_runtimes import OUR_OWN, RemoteSession, Runtime
from onnxkiln_workers.pipeline.runtime.random_operators import make_repeatable
from onnxkiln_workers.pipeline.runtime.sessions import numpy_type, open_session
from onnxkiln_workers.targets import Target


@dataclass(frozen=True)
class Call:
    file: str
    session: ort.InferenceSession
    feed: Feed
    outputs: Tensors
    seconds: float


class GraphRunner:
    def __init__(
        self,
        folder: Path,
        graphs: Sequence[Graph],
        target: Target,
        *,
        timed: bool = False,
        max_bytes: int | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        """In `runtime`, if that has a folder; and else in ours.

        A target may want a process for each session. A timed one has passed its checks, and stays.
        """
        if not (runtime and runtime.folder):
            runtime = OUR_OWN if target.isolates_sessions and not timed else None
        self._graphs = graphs
        self._sessions: dict[str, ort.InferenceSession] = {}
        for graph in graphs:
            with TemporaryDirectory() as scratch:
                path = folder / graph.file
                if graph.draws_random and not timed:
                    make_repeatable(model := load_graph(path))
                    save_graph(model, path := Path(scratch, graph.file))
                self._sessions[graph.file] = (
                    RemoteSession(path, target.provider, runtime, max_bytes)
                    if runtime
                    else open_session(path, target.provider, timed=timed, max_bytes=max_bytes)
                )
        # Fed to every call of a graph that has an input of that name.
        self.settings: Tensors = {}
        # For inputs that were optional when the cases were written.
        self.defaults: Tensors = {}

    def run(self, case: Case) -> Iterator[Call]:
        """The encoder or whole model, then each call of the decoder.

        A decoder's outputs include the cache that it was given and did not write again.
        """
        encoded: Feed = {}
        if case.inputs or case.decoding is None:
            call = self._call(case.file or self._graphs[0].file, case.inputs)
            encoded = case.inputs | call.outputs
            yield call
        if case.decoding is not None:
            yield from self._decode(case.decoding, encoded)

    def close(self) -> None:
        self._sessions.clear()

    def _decode(self, decoding: Decoding, encoded: Feed) -> Iterator[Call]:
        caches = [each for graph in self._graphs for each in graph.inputs if each.is_cache]
        # An encoder may give the cross-attention's part.
        crossed = {
            str(each.fed_by): encoded[each.fed_by] for each in caches if each.fed_by in encoded
        }
        cache: Tensors = {}
        for start, end in decoding.spans():
            graph = self._decoder("cached decoder" if cache else "first decoder")
            # A graph without a cache reads the whole sequence again.
            given = decoding.inputs(start if cache else 0, end) | {"flag": np.array([bool(cache)])}
            feed: Feed = {}
            for each in graph.inputs:
                if each.is_cache:
                    known = (cache | crossed).get(str(each.fed_by))
                    feed[each.name] = self._empty(graph, each, decoding) if known is None else known
                elif each.fed_by in encoded:
                    feed[each.name] = encoded[each.fed_by]
                elif each.meaning in given:
                    feed[each.name] = given[each.meaning].astype(each.dtype, copy=False)
            call = self._call(graph.file, feed)
            logits = {
                str(graph.logits): call.outputs[str(graph.logits)][:, 0 if cache else start :]
            }
            for each in (each for each in caches if each.fed_by in call.outputs):
                # On a cache, a merged decoder returns placeholders for the cross-attention's part.
                if each.meaning != "cross cache" or each.fed_by not in cache:
                    cache[str(each.fed_by)] = call.outputs[str(each.fed_by)]
            yield replace(call, outputs=call.outputs | logits | cache)

    def _decoder(self, role: Role) -> Graph:
        decoders = [graph for graph in self._graphs if graph.logits]
        return next((graph for graph in decoders if graph.role == role), decoders[0])

    def _empty(self, graph: Graph, cache: Input, decoding: Decoding) -> np.ndarray:
        # A head count or size is free only in a graph that takes an empty cache of any shape.
        sizes = [size if isinstance(size, int) else 1 for size in cache.dims]
        sizes[0] = len(decoding.ids)
        if cache.holds_keys:
            sizes[-2] = 0
        # A build in fp16 has a cache in fp16.
        declared = {item.name: item.type for item in self._sessions[graph.file].get_inputs()}
        return np.zeros(sizes, numpy_type(declared[cache.name]))

    def _call(self, file: str, inputs: Feed) -> Call:
        session, inputs = self._sessions[file], self.defaults | inputs | self.settings
        feed = {
            item.name: inputs[item.name] for item in session.get_inputs() if item.name in inputs
        }
        once_optional = (item for item in session.get_inputs() if item.name in self.defaults)
        for item in (*session.get_overridable_initializers(), *once_optional):
            if item.name in inputs:
                feed[item.name] = np.asarray(inputs[item.name], numpy_type(item.type))
        start = time.perf_counter()
        return Call(file, session, feed, outputs_of(session, feed), time.perf_counter() - start)


def outputs_of(session: ort.InferenceSession, feed: Feed) -> Tensors:
    names = [item.name for item in session.get_outputs()]
    return dict(_flat(dict(zip(names, run_once(session, feed), strict=True))))


def _flat(outputs: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Sequences, maps and empty optionals become plain tensors, which a bundle can hold."""
    for name, value in outputs.items():
        if value is None or isinstance(value, list | dict):
            items = value if isinstance(value, dict) else dict(enumerate(value or ()))
            yield f"{prefix}{name}.length", np.array(len(items))
            yield from _flat(items, f"{prefix}{name}.")
        else:
            array = np.asarray(value)
            yield f"{prefix}{name}", array.astype(str) if array.dtype == object else array
