"""Run a session with its tensors where it computes: through IOBinding on a GPU."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxkiln_workers.pipeline.runtime.gpu_memory import noticing_a_full_gpu
from onnxkiln_workers.pipeline.runtime.sessions import CUDA

# The providers whose sessions are bound, with their device. On a CPU a plain run copies nothing.
BOUND_DEVICES = {CUDA: "cuda"}


def run_once(session: ort.InferenceSession, feed: Mapping[str, Any]) -> list[Any]:
    """All outputs, in the host's memory."""
    if not _binds(session):
        return session.run(None, feed)
    with noticing_a_full_gpu(CUDA in session.get_providers()):
        bound = BoundRun(session, feed)
        bound()
        return bound.outputs()


def repeatable(session: ort.InferenceSession, feed: Mapping[str, Any]) -> Callable[[], object]:
    """A call to be timed: it returns when the work is done, and copies nothing to or from a GPU."""
    return BoundRun(session, feed) if _binds(session) else partial(session.run, None, feed)


class BoundRun:
    def __init__(self, session: ort.InferenceSession, feed: Mapping[str, Any]) -> None:
        self._session, self._binding = session, session.io_binding()
        # The binding holds pointers, not references.
        self._feed = {name: np.asarray(value, order="C") for name, value in feed.items()}
        for name, value in self._feed.items():
            # Copied now to where its reader runs. An `If` wants its condition on the host.
            self._binding.bind_cpu_input(name, value)
        for output in session.get_outputs():
            self._binding.bind_output(output.name, BOUND_DEVICES[session.get_providers()[0]])
        self._binding.synchronize_inputs()

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def outputs(self) -> list[Any]:
        return self._binding.copy_outputs_to_cpu()


def _binds(session: ort.InferenceSession) -> bool:
    """Sequences, maps and strings cannot be bound; a file given to `rewrite` may have them."""
    types = [item.type for item in (*session.get_inputs(), *session.get_outputs())]
    are_numbers = all(name.startswith("tensor(") and name != "tensor(string)" for name in types)
    return are_numbers and session.get_providers()[0] in BOUND_DEVICES
