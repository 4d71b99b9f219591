"""The inputs that are timed. For a graph, the plain export says which there are."""

from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession

from benchmarks import cases
from benchmarks.engines import Feed
from benchmarks.table import Row
from onnxkiln_workers.pipeline.runtime.sessions import numpy_type

Shapes = dict[str, list[int]]  # without the batch; 0 is an open size
MEDIA = {"input_features": (80, 3000), "pixel_values": (3, 224, 224)}


def input_shapes(graph: Path) -> Shapes:
    import onnx

    inputs = onnx.load(graph, load_external_data=False).graph.input
    return {v.name: [dim.dim_value for dim in v.type.tensor_type.shape.dim[1:]] for v in inputs}


def timed_feed(row: Row, plain: Path) -> Feed:
    if row.new_tokens:
        return _prompt(row, plain) | {"new_tokens": np.array(row.new_tokens)}
    lengths, shapes = np.array(row.lengths), input_shapes(plain / row.graph(merged=True))
    tokens = np.random.default_rng(0).integers(1000, 20000, (len(lengths), lengths.max()))
    return feed_for(shapes, tokens, lengths, row.cache, row.source)


def _prompt(row: Row, plain: Path) -> Feed:
    """Real text or speech: a model may take less time over noise than over what it is made for."""
    if row.model.hears:
        return {"input_features": cases.read(plain)[0]["input_features"]}
    tokenizer = cases.tokenizer_of(plain)
    tokenizer.enable_truncation(row.lengths[0])
    text = " ".join(cases.texts())
    ids = tokenizer.encode(f"summarize: {text}" if row.model.has_two_stacks else text).ids
    return {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}


def feed_for(
    shapes: Shapes, tokens: np.ndarray, lengths: np.ndarray, cache: int = 0, source: int = 0
) -> Feed:
    """Rows padded on the right, after a cache of noise."""
    random, (batch, length) = np.random.default_rng(0), tokens.shape
    positions = np.arange(cache + length)
    known = {
        "input_ids": tokens,
        "attention_mask": (positions < cache + lengths[:, None]).astype(np.int64),
        "token_type_ids": np.zeros_like(tokens),
        "position_ids": np.tile(positions[cache:], (batch, 1)),
        "cache_position": positions[cache:],
        "encoder_attention_mask": np.ones((batch, source), np.int64),
        "use_cache_branch": np.array([cache > 0]),
    }

    def noise(name: str) -> np.ndarray:
        if shape := MEDIA.get(name):
            return random.standard_normal((batch, *shape), np.float32)
        open_size = source if "encoder" in name else cache
        shape = [size or open_size for size in shapes[name]]
        return random.standard_normal((batch, *shape), np.float32) / 4

    return {name: known[name] if name in known else noise(name) for name in shapes}


def fitted(feed: Feed, session: InferenceSession) -> Feed:
    """What this session takes of the feed, in its types: a cache may be fp16."""
    return {v.name: feed[v.name].astype(numpy_type(v.type)) for v in session.get_inputs()}
