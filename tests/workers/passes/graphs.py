"""Small graphs, and the one check of a rewrite: its form and its meaning."""

import io
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from onnxkiln_workers.contract.graphs import EXACT_PASSES
from onnxkiln_workers.passes.options import PassOptions
from onnxkiln_workers.passes.run import run_passes


def parse(text, opset=18):
    imports = f'["" : {opset}, "com.microsoft" : 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> g {text}")


def trace(function, axes, feed, opset=18, outputs=("y",)):
    """Export a function of tensors; `axes` names each input's dynamic axes, as "b s -"."""
    import torch

    module = type("Traced", (torch.nn.Module,), {"forward": lambda self, *xs: function(*xs)})()
    dynamic = {
        name: {axis: word for axis, word in enumerate(words.split()) if word != "-"}
        for name, words in axes.items()
    }
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            tuple(torch.from_numpy(value) for value in feed.values()),
            buffer,
            input_names=list(feed),
            output_names=list(outputs),
            dynamic_axes=dynamic,
            opset_version=opset,
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def session(model, optimize=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run(loaded, feed):
    names = {each.name for each in (*loaded.get_inputs(), *loaded.get_overridable_initializers())}
    return loaded.run(None, {name: value for name, value in feed.items() if name in names})


def apply(model, passes=EXACT_PASSES, **options):
    graph = ir.from_proto(onnx.load_from_string(model.SerializeToString()))
    report = run_passes(graph, passes, PassOptions(**options), "model.onnx")
    return ir.to_proto(graph), report


def rewrite(model, feeds, passes=EXACT_PASSES, tolerance=1e-5, optimize=True, **options):
    """Run the passes; every output must stay as it was, and a second run must change nothing."""
    result, report = apply(model, passes, **options)
    if all(each.type.tensor_type.HasField("shape") for each in model.graph.input):
        onnx.checker.check_model(result)
    assert [each.name for each in result.graph.output] == [each.name for each in model.graph.output]
    before, after = session(model, optimize=False), session(result, optimize)
    assert feeds
    for feed in feeds:
        for expected, found in zip(run(before, feed), run(after, feed), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)
            else:
                np.testing.assert_array_equal(found, expected)
    again, _ = apply(result, passes, **options)
    assert again == result
    return result, report


def nodes_of(model, op_type):
    return [node for node in ir.from_proto(model).graph.all_nodes() if node.op_type == op_type]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)
