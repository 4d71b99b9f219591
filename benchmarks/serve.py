"""Hold one contender loaded, and time it on request: `serve ROW_NUMBER PROVIDER ENGINE GRAPH`.

A line on standard input is `[feed.npz, runs, output.npy or null]`; the answer lists seconds.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.feeds import Feed, fitted
from benchmarks.table import CPU, CUDA, ROWS, Row

# For a feed: the call to be timed, and one that gives its first output on the host.
Calls = tuple[Callable[[], object], Callable[[], np.ndarray]]
Engine = Callable[[Feed], Calls]


def onnxruntime(row: Row, provider: str, graph: str) -> Engine:
    from onnxruntime import InferenceSession

    from onnxkiln_workers.pipeline.runtime.binding import repeatable, run_once
    from onnxkiln_workers.pipeline.runtime.sessions import open_session

    if provider == CPU:
        session = InferenceSession(graph, providers=["CPUExecutionProvider"])
    else:
        session = open_session(Path(graph), provider, timed=True)

    def bind(feed: Feed) -> Calls:
        own = fitted(feed, session)
        return repeatable(session, own), lambda: run_once(session, own)[0]

    return bind


def openvino(row: Row, provider: str, graph: str) -> Engine:
    from openvino import Core

    # On a CPU with bf16 it would otherwise leave full precision by itself.
    model = Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = model.create_infer_request()

    def bind(feed: Feed) -> Calls:
        own = {each: feed[min(each.names & feed.keys())] for each in model.inputs}
        run = partial(request.infer, own, share_inputs=True, share_outputs=True)
        return run, lambda: run()[0]

    return bind


def pytorch(row: Row, provider: str, graph: str) -> Engine:
    import torch
    import transformers

    auto_class = getattr(transformers, row.model.auto_class)
    model = auto_class.from_pretrained(row.model.hub_id, dtype=torch.float32).eval().to(provider)
    torch.backends.cuda.matmul.allow_tf32 = True  # as in onnxruntime's default session
    torch.set_grad_enabled(False)

    def call(inputs: dict, layers: list) -> torch.Tensor:
        if row.encoder:
            return model.get_encoder()(**inputs)[0]
        if row.source:
            return model(
                decoder_input_ids=inputs["input_ids"],
                attention_mask=inputs.get("encoder_attention_mask"),
                encoder_outputs=(inputs["encoder_hidden_states"],),
                past_key_values=transformers.EncoderDecoderCache.from_legacy_cache(layers),
            )[0]
        if row.cache:
            inputs = inputs | {
                "past_key_values": transformers.DynamicCache.from_legacy_cache(layers)
            }
        return model(**inputs, **({"logits_to_keep": 1} if row.model.logits == "last" else {}))[0]

    def bind(feed: Feed) -> Calls:
        inputs, layers = {}, {}
        for name, array in feed.items():
            tensor = torch.from_numpy(array).to(provider)
            if name.startswith("past_key_values."):
                layers.setdefault(name.split(".")[1], []).append(tensor)
            else:
                inputs[name] = tensor

        def run() -> torch.Tensor:
            result = call(inputs, list(layers.values()))
            if provider == CUDA:
                torch.cuda.synchronize()
            return result

        return run, lambda: run().cpu().numpy()

    return bind


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print
    number, provider, engine, graph = sys.argv[1:]
    bind = globals()[engine](ROWS[int(number)], provider, graph)
    bound = {}
    for line in sys.stdin:
        feed, runs, output = json.loads(line)
        if feed not in bound:
            bound[feed] = bind(dict(np.load(feed)))
        (run, result), seconds = bound[feed], []
        for _ in range(runs):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        if output:
            np.save(output, result())
        print(json.dumps(seconds), file=answers, flush=True)


if __name__ == "__main__":
    main()
