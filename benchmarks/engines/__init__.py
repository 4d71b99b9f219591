"""What runs a contender's files: a module for each engine, imported in its own environment.

    load(row, provider, path) -> Engine     to time a graph, or a folder's whole generation
    outputs(row, provider, plain, folder)   for accuracy: an array for each case of cases.py

A generation's feed holds the prompt and `new_tokens`, and its result is the new tokens.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

Feed = dict[str, np.ndarray]
# For a feed: the call to be timed, and one that gives its first output on the host.
Calls = tuple[Callable[[], object], Callable[[], np.ndarray]]
Engine = Callable[[Feed], Calls]

# Whisper is told its language, so nobody spends a step on detecting it.
WHISPER_SETTINGS = {"language": "en", "task": "transcribe"}
WHISPER_PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")


def generating(generate: Callable[[Feed, int], object]) -> Engine:
    """`generate` takes the prompt's inputs and a count, and returns that many new tokens."""

    def bind(feed: Feed) -> Calls:
        inputs = {name: value for name, value in feed.items() if name != "new_tokens"}
        run = partial(generate, inputs, int(feed["new_tokens"]))
        return run, lambda: np.asarray(run())

    return bind
