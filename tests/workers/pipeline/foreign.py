"""ONNX files as other people make them."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper


def tensor(name, shape, dtype=np.float32):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def save_graph(path, nodes, inputs, outputs, weights=None):
    weights = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    return path


def run(path, feed):
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)


def parsed(path, text):
    """From ONNX's text form, beginning at the graph's inputs."""
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}'), path)
    return path
