"""Drive onnxruntime-genai, in a process that has the engine ahead on its path.

    python driver.py ORDER.json ANSWER.json

The order names one of the functions below, and its arguments. This file imports nothing of ours.
"""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The engine reads it once, as it is imported.
og: Any = import_module("onnxruntime_genai")

Rows = list[list[int]]
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
_SPIN_SECONDS = 0.05  # A session's threads spin on after a run, on the cores of the next.


def start() -> str:
    return og.__version__


def tokenize(folder: str, sources: list[Any], special: bool) -> list[tuple[list[int], str]]:
    """The ids of each text or chat, and the text that they decode to."""
    tokenizer, found = og.Tokenizer(folder), []
    for source in sources:
        is_text = isinstance(source, str)
        tokenizer.update_options(add_special_tokens=str(special and is_text).lower())
        ids = tokenizer.encode(
            source if is_text else tokenizer.apply_chat_template(json.dumps(source))
        )
        found.append((ids.tolist(), tokenizer.decode(ids)))
    return found


def follow(folder: str, threads: int, trials: list[list[Rows]], pad: int, output: str) -> None:
    """Feed each trial's calls, and save the logits after each. None of their tokens ends a row."""
    model, saved = _load(folder, threads, eos_token_id=pad), []
    for calls in trials:
        length = sum(len(call[0]) for call in calls)
        generator = _start(model, calls[0], max_length=length, min_length=0, no_repeat_ngram_size=0)
        steps = [generator.get_logits()]
        for call in calls[1:]:
            if len(call) == 1:
                generator.append_tokens(np.array(call, np.int32))
            else:  # A batch takes no further tokens, so it is made to choose them.
                is_wanted = np.arange(steps[-1].shape[-1]) == np.array(call)[..., None]
                generator.set_logits(is_wanted.astype(np.float32))
                generator.generate_next_token()
            steps.append(generator.get_logits())
        saved.append(np.concatenate(steps, axis=1))
    np.savez(output, *saved)


def search(folder: str, threads: int, prompts: Rows, count: int) -> Rows:
    """The next tokens of each row, under the folder's own settings but for sampling."""
    width = len(prompts[0])
    model = _load(folder, threads)
    generator = _start(model, prompts, min_length=width + count, max_length=width + count)
    while not generator.is_done():
        if not (generator.get_logits() < np.inf).all():
            raise OverflowError("the scores are not finite")
        generator.generate_next_token()
    return [generator.get_sequence(row)[width:].tolist() for row in range(len(prompts))]


def paste(folder: str, snippet: str) -> list[int]:
    """Run the snippet in the folder; the ids of its prompt."""
    os.chdir(folder)
    names: dict[str, Any] = {}
    exec(snippet, names)
    return np.ravel(names["prompt"]).tolist()


def race(
    folder: str, plain: str, threads: int, prompt: Rows, count: int, rounds: int, seconds: float
) -> list[list[tuple[float, float]]]:
    """For `plain`, then for `folder`: each run's seconds until its first token and its last.

    After a warm-up they take turns, for `rounds` and then until `seconds` have passed.
    """
    models = [_load(side, threads) for side in (plain, folder)]
    length, deadline = len(prompt[0]) + count, time.perf_counter() + seconds
    times: list[list[tuple[float, float]]] = [[], []]
    while len(times[0]) <= rounds or time.perf_counter() < deadline:
        for side in (1, 0) if len(times[0]) % 2 else (0, 1):
            time.sleep(_SPIN_SECONDS)
            start = time.perf_counter()
            generator = _start(models[side], prompt, min_length=length, max_length=length)
            generator.generate_next_token()
            first = time.perf_counter() - start
            for _ in range(count - 1):
                generator.generate_next_token()
            times[side].append((first, time.perf_counter() - start))
    return [runs[1:] for runs in times]


def _load(folder: str, threads: int, **changes: int) -> Any:
    config, options = og.Config(folder), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}, **changes}}))
    return og.Model(config)


def _start(model: Any, prompts: Rows, **options: int) -> Any:
    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=len(prompts), **_GREEDY, **options)
    generator = og.Generator(model, params)
    generator.append_tokens(np.array(prompts, np.int32))
    return generator


if __name__ == "__main__":
    order, answer = map(Path, sys.argv[1:])
    function, arguments = json.loads(order.read_text("utf-8"))
    try:
        result = {"value": globals()[function](**arguments)}
    except Exception as error:
        result = {"error": str(error) or type(error).__name__}
    answer.write_text(json.dumps(result), "utf-8")
