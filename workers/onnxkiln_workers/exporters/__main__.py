"""A producer's process: carry out the one order on standard input (see `bundle.orders`).

A producer is a package here whose module `producer` has `produce`, `measure_noise` and `use`.
"""

import gc
from importlib import import_module
from types import ModuleType

from onnxkiln_workers.contract.progress import Emit
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.orders import Noise, ProducerOrder, Usage
from onnxkiln_workers.pipeline.runtime.process import serve
from onnxkiln_workers.pipeline.runtime.progress import doing, telling_steps
from onnxkiln_workers.startup import loading_libraries


def _producer(order: ProducerOrder) -> ModuleType:
    return import_module(f"onnxkiln_workers.exporters.{order.producer}.producer")


def carry_out(order: ProducerOrder, emit: Emit) -> None:
    producer, bundle = _producer(order), Bundle(order.bundle)
    if order.action == "produce":
        producer.produce(order, bundle, emit)
    elif order.action == "measure_noise":
        bundle.write("noise", producer.measure_noise(order, bundle, emit), Noise)
    else:
        bundle.write("usage", producer.use(order, bundle), Usage)


def main(text: bytes, emit: Emit) -> None:
    order = ProducerOrder.model_validate_json(text)
    # Tracing makes millions of objects, and few of them are garbage.
    gc.set_threshold(200_000, 20)
    with telling_steps(emit):
        doing("loading the libraries")
        with loading_libraries():
            _producer(order)
        carry_out(order, emit)


if __name__ == "__main__":
    serve(main)
