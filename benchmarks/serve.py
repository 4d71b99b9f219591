"""Hold one contender loaded, and time it on request: `serve ENGINE ROW_NUMBER GRAPH`.

A line on standard input is `[feed.npz, runs, output.npy or null]`; the answer lists seconds.
"""

import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.table import ROWS, Row

Feed = dict[str, np.ndarray]
Engine = Callable[[Feed], Callable[[], np.ndarray]]


def onnxruntime(row: Row, graph: str) -> Engine:
    from onnxruntime import InferenceSession

    session = InferenceSession(graph)
    names = [each.name for each in session.get_inputs()]

    def bind(feed: Feed) -> Callable[[], np.ndarray]:
        own = {name: feed[name] for name in names}
        return lambda: session.run(None, own)[0]

    return bind


def openvino(row: Row, graph: str) -> Engine:
    from openvino import Core

    # On a CPU with bf16 it would otherwise leave full precision by itself.
    model = Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = model.create_infer_request()

    def bind(feed: Feed) -> Callable[[], np.ndarray]:
        own = {each: feed[min(each.names & feed.keys())] for each in model.inputs}
        return lambda: request.infer(own, share_inputs=True, share_outputs=True)[0]

    return bind


def pytorch(row: Row, graph: str) -> Engine:
    import torch
    import transformers

    auto_class = getattr(transformers, row.model.auto_class)
    model = auto_class.from_pretrained(row.model.hub_id, dtype=torch.float32).eval()
    torch.set_grad_enabled(False)

    def call(inputs: dict, layers: list) -> np.ndarray:
        if row.encoder:
            return model.get_encoder()(**inputs)[0].numpy()
        if row.source:
            return model(
                decoder_input_ids=inputs["input_ids"],
                attention_mask=inputs.get("encoder_attention_mask"),
                encoder_outputs=(inputs["encoder_hidden_states"],),
                past_key_values=transformers.EncoderDecoderCache.from_legacy_cache(layers),
            )[0].numpy()
        if row.cache:
            inputs = inputs | {
                "past_key_values": transformers.DynamicCache.from_legacy_cache(layers)
            }
        return model(**inputs, **({"logits_to_keep": 1} if row.model.logits == "last" else {}))[
            0
        ].numpy()

    def bind(feed: Feed) -> Callable[[], np.ndarray]:
        inputs, layers = {}, {}
        for name, array in feed.items():
            if name.startswith("past_key_values."):
                layers.setdefault(name.split(".")[1], []).append(torch.from_numpy(array))
            else:
                inputs[name] = torch.from_numpy(array)
        return lambda: call(inputs, list(layers.values()))

    return bind


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print
    engine, number, graph = sys.argv[1:]
    bind = globals()[engine](ROWS[int(number)], graph)
    bound = {}
    for line in sys.stdin:
        feed, runs, output = json.loads(line)
        if feed not in bound:
            bound[feed] = bind(dict(np.load(feed)))
        seconds = []
        for _ in range(runs):
            start = time.perf_counter()
            result = bound[feed]()
            seconds.append(time.perf_counter() - start)
        if output:
            np.save(output, result)
        print(json.dumps(seconds), file=answers, flush=True)


if __name__ == "__main__":
    main()
