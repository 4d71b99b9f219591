"""Convert a graph as the pipeline does, and run it where an overflow shows."""

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.half.convert import to_half
from onnxkiln_workers.passes.half.ranges import watched_values
from tests.workers.passes.graphs import run, session


def copy_of(proto):
    return ir.from_proto(onnx.load_from_string(proto.SerializeToString()))


def values(proto, names, feed):
    """The main graph's values of these names, as they are computed."""
    model = copy_of(proto)
    wanted = [value for node in model.graph for value in node.outputs if value.name in names]
    model.graph.outputs.clear()
    model.graph.outputs.extend(wanted)
    arrays = run(session(ir.to_proto(model), optimize=False), feed)
    return feed | {value.name: array for value, array in zip(wanted, arrays, strict=True)}


def peaks_of(proto, feed):
    names = [value.name for value in watched_values(copy_of(proto))]
    found = values(proto, names, feed)
    return {n: float(np.abs(found[n][np.isfinite(found[n])]).max(initial=0)) for n in names}


def halved(proto, feed=None, **options):
    """The converted graph and the operators left in fp32; with a feed, calibrated on it."""
    model = copy_of(proto)
    for index, node in enumerate(model.graph.all_nodes()):
        node.name = node.name or node.outputs[0].name or f"node_{index}"
    left = to_half(model, peaks=peaks_of(proto, feed) if feed else {}, **options)
    result = ir.to_proto(model)
    session(result)
    return result, sorted(node.op_type for node in model.graph.all_nodes() if node.name in left)


def overflowing(proto, feed):
    """The fp16 values that hold an infinity. The CPU computes most in fp32, and rounds only those
    that it has to return."""
    facts = Facts(copy_of(proto))
    made = (value for node in facts.model.graph for value in node.outputs)
    names = {value.name for value in made if facts.dtype(value) == ir.DataType.FLOAT16}
    assert names
    found = values(proto, names, feed)
    return sorted(name for name in names if np.isinf(found[name]).any())


def assert_close(found, expected, share=1e-2):
    assert np.abs(found - expected).max() <= share * np.abs(expected).max()
