"""The process behind a `RemoteSession`, with any other runtime ahead on its path."""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.pipeline.runtime.gpu_memory import OutOfGpuMemory, noticing_a_full_gpu
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit
from onnxkiln_workers.pipeline.runtime.other_runtimes import Port
from onnxkiln_workers.pipeline.runtime.sessions import open_session, run_a_node

# What runs a feed; and the version, the inputs, the optional inputs and the outputs.
Opened = tuple[Callable[[Any], list[Any]], tuple[str, list[Port], list[Port], list[Port]]]


def _in_onnxruntime(path: Path, provider: Provider, max_bytes: int | None) -> Opened:
    session = open_session(path, provider, max_bytes=max_bytes)

    def run(feed: dict[str, Any]) -> list[Any]:
        try:
            with noticing_a_full_gpu(provider == "cuda"):
                return session.run(None, feed)
        except OutOfGpuMemory:
            # The arena says so of any failed cudaMalloc. After an illegal access, this names it.
            run_a_node(provider)
            raise

    inputs, optional, outputs = (
        [Port(each.name, each.type) for each in ports()]
        for ports in (session.get_inputs, session.get_overridable_initializers, session.get_outputs)
    )
    return run, (ort.__version__, inputs, optional, outputs)


def _in_openvino(path: Path, *_: object) -> Opened:
    import openvino

    graph = onnx.load(path, load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [_port(value) for value in graph.input if value.name not in constants]
    outputs = [_port(value) for value in graph.output]
    del graph
    # By default it computes in bf16 where the CPU can.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": cpu_limit()}
    model = openvino.compile_model(path, "CPU", settings)

    def run(feed: dict[str, Any]) -> list[Any]:
        results = model(feed)
        return [results[each.name] for each in outputs]

    return run, (openvino.__version__, inputs, [], outputs)


def _port(value: onnx.ValueInfoProto) -> Port:
    element = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)
    return Port(value.name, f"tensor({element.lower()})")


def main() -> None:
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    run = None
    orders = os.fdopen(0, "rb")
    while orders.peek(1):
        message, answer = pickle.load(orders), object()
        try:
            if run is None:
                engine, *where = message
                run, answer = (_in_openvino if engine == "OpenVINO" else _in_onnxruntime)(*where)
            else:
                answer = run(message)
        except OutOfGpuMemory:
            answer = OutOfGpuMemory()
        except Exception as error:  # Its class may not exist in the other process.
            answer = MemoryError() if isinstance(error, MemoryError) else RuntimeError(str(error))
        pickle.dump(answer, channel, pickle.HIGHEST_PROTOCOL)
        channel.flush()


if __name__ == "__main__":
    main()
