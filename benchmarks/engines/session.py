"""One graph in a default onnxruntime session."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession

from benchmarks import cases
from benchmarks.engines import Calls, Engine, Feed
from benchmarks.feeds import feed_for, fitted, input_shapes
from benchmarks.table import CPU, Row
from onnxkiln_workers.pipeline.runtime.binding import repeatable, run_once
from onnxkiln_workers.pipeline.runtime.sessions import open_session


def load(row: Row, provider: str, graph: Path) -> Engine:
    if provider == CPU:
        session = InferenceSession(graph, providers=["CPUExecutionProvider"])
    else:
        session = open_session(graph, provider, timed=True)

    def bind(feed: Feed) -> Calls:
        own = fitted(feed, session)
        return repeatable(session, own), lambda: run_once(session, own)[0]

    return bind


def outputs(row: Row, provider: str, plain: Path, folder: Path) -> Iterator[np.ndarray]:
    main = row.graph(merged=True)
    shapes = input_shapes(plain / main)
    session = cache(lambda name: open_session(folder / name, provider))

    def run(name: str, feed: Feed) -> np.ndarray:
        return run_once(session(name), fitted(feed, session(name)))[0]

    for case in cases.read(plain):
        if row.model.sees:
            yield run(main, case)
        elif row.model.has_two_stacks:
            states, tokens = run("encoder_model.onnx", case), case["decoder_input_ids"]
            feed = feed_for(shapes, tokens, np.array([tokens.size]), source=states.shape[1])
            feed["encoder_hidden_states"] = states
            yield run(main if (folder / main).exists() else "decoder_model.onnx", feed)
        else:
            yield run(main, feed_for(shapes, case["input_ids"], case["attention_mask"].sum(1)))
