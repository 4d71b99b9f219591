"""The plain export in OpenVINO."""

from functools import partial
from pathlib import Path

from openvino import Core

from benchmarks.engines import Calls, Engine, Feed
from benchmarks.table import Row


def load(row: Row, provider: str, graph: Path) -> Engine:
    # On a CPU with bf16 it would otherwise leave full precision by itself.
    model = Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = model.create_infer_request()

    def bind(feed: Feed) -> Calls:
        own = {each: feed[min(each.names & feed.keys())] for each in model.inputs}
        run = partial(request.infer, own, share_inputs=True, share_outputs=True)
        return run, lambda: run()[0]

    return bind
