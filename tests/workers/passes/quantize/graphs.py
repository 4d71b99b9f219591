"""Small graphs with given weights, and their quantized copies."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln_workers.passes.quantize.encoding import encode
from onnxkiln_workers.passes.quantize.rewrite import quantize
from onnxkiln_workers.passes.quantize.rounding import Activations, smoothquant
from onnxkiln_workers.passes.quantize.weights import find_weights
from onnxkiln_workers.targets import CPU
from tests.workers.passes.graphs import parse, run, session


def graph(text, opset=18, **weights):
    model = parse(text, opset)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def quantized(model, format, rows=None, switched=False, target=CPU, static=False, but=()):
    """`rows` calibrate every weight."""
    copy = ir.from_proto(onnx.load_from_string(model.SerializeToString()))
    weights, seen = [w for w in find_weights(copy) if w.value.name not in but], Activations()
    if rows is not None:
        seen.add(rows)
    divisors, gram = smoothquant(seen, [each.matrix_IO for each in weights]), seen.take_gram()
    encoded = {
        weight: replace(encode(weight, format, divisors, gram, seen), is_static=static)
        for weight in weights
    }
    quantize(
        copy, encoded, {weight: n for n, weight in enumerate(weights)} if switched else None, target
    )
    return ir.to_proto(copy)


def error(model, other, feed):
    """The largest of any output, relative to its norm."""
    pairs = list(zip(run(session(model), feed), run(session(other), feed), strict=True))
    assert all(found.shape == expected.shape for expected, found in pairs)
    return max(np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in pairs)


def large_tensors(model, least):
    return [each for each in model.graph.initializer if np.prod(each.dims) >= least]
