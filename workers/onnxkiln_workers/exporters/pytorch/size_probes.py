"""Try a traced graph against PyTorch at other sizes, to learn where its free axes are right."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime
import torch

from onnxkiln_workers.exporters.bundle.agreement import BOUND, MAX_BOUND, Tensors, compare, expect
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.inputs.cases import Sampler, longest_reach
from onnxkiln_workers.exporters.inputs.media import at_image_size, image_inputs
from onnxkiln_workers.exporters.pytorch.decisions import Decisions
from onnxkiln_workers.exporters.pytorch.model import LoadedModel
from onnxkiln_workers.exporters.pytorch.refusal import is_refusal
from onnxkiln_workers.exporters.pytorch.state import unchanged
from onnxkiln_workers.pipeline.runtime.runner import outputs_of
from onnxkiln_workers.pipeline.runtime.sessions import open_session

Size = tuple[int, int]
Verdict = Literal["right", "wrong", "raises", "refused"]  # the last by PyTorch

# An error this many times that at the traced size is no rounding.
_MARGIN = 10
# Doubling a larger image would take more memory than the rest of the job.
_MOST_PIXELS_TO_DOUBLE = 400 * 400
# Most backbones shrink an image 32 times, and some take only multiples of that.
_STRIDE = 32


@dataclass
class Prober:
    source: LoadedModel
    path: Path
    usual: Case  # at the traced size
    notes: list[str] = field(default_factory=list)

    def fixed_image_size(self, traced: Size, decisions: Decisions) -> Size | None:
        """The one size that the graph may take; None if its height and width stay free."""
        own = traced
        if self.source.processor is not None:
            own = image_inputs(self.source, 1)["pixel_values"].shape[2:]
        sizes = _image_sizes(traced, own, bool(decisions.places))
        found: dict[Size, Verdict] = {}
        for size in sizes:
            found[size] = self._verdict(at_image_size(self.usual.inputs, size))
            if found[size] == "wrong":
                break
        by_verdict = {verdict: size for size, verdict in reversed(found.items())}
        if bad := by_verdict.get("wrong") or (found.get(own) == "raises" and own):
            reason = f"the traced graph does not follow the model at {_words(bad)}"
        elif "right" in by_verdict:
            if size_ := by_verdict.get("raises"):
                self.notes.append(
                    "The graph raises an error at some image sizes that the PyTorch model takes, "
                    f"such as {_words(size_)}."
                )
            return None
        elif "raises" in by_verdict:
            reason = "the traced graph runs at no other size that was tried"
        else:
            return traced
        own = traced if found.get(own) == "refused" else own
        self.notes.append(f"The graph takes images of {_words(own)} only: {reason}.")
        return own

    def longest_text(self, traced: int, sizes: Iterable[int]) -> int | None:
        """The greatest length before the first at which the graph is wrong; None if none is."""
        sampler, right = Sampler(self.source, self.usual.inputs), traced
        reach = min(longest_reach(self.source), sampler.signature.max_length or np.inf)
        around = {size + step for size in sizes for step in (-1, 0, 1)}
        for length in sorted(length for length in around if traced < length <= reach):
            inputs = sampler.text(np.ones((1, length), np.int64))
            verdict = self._verdict({name: inputs[name] for name in self.usual.inputs})
            if verdict == "wrong":
                self.notes.append(
                    f"The graph takes at most {right} tokens, and raises an error for more: at "
                    f"{length}, the model takes a path that the trace does not hold."
                )
                return right
            right = length if verdict == "right" else right
        return None

    def _verdict(self, inputs: Tensors) -> Verdict:
        error = self._error(inputs)
        if isinstance(error, str):
            return error
        return "right" if error <= BOUND or error <= self._usual_bound else "wrong"

    @cached_property
    def _usual_bound(self) -> float:
        """A graph that is wrong at the traced size too is left for parity to report."""
        error = self._error(self.usual.inputs)
        if isinstance(error, str) or error > MAX_BOUND:
            return np.inf
        return min(_MARGIN * error, MAX_BOUND)

    def _error(self, inputs: Tensors) -> float | Literal["raises", "refused"]:
        case = Case("", inputs, None, self.usual.file, self.usual.source_names)
        try:
            with torch.no_grad(), unchanged(self.source.model):
                wanted = self.source.outputs(case)
        except Exception as error:
            if not is_refusal(error):
                raise
            return "refused"
        feed = {item.name: inputs[item.name] for item in self._session.get_inputs()}
        try:
            got = outputs_of(self._session, feed)
        except MemoryError:
            raise
        except Exception:  # onnxruntime's errors share no other base.
            return "raises"
        findings = [compare(got[n], expect(v), 1.0) for n, v in wanted.items() if n in got]
        return max(np.inf if each.error is None else each.error for each in findings)

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return open_session(self.path)


def _image_sizes(traced: Size, own: Size, decides: bool) -> list[Size]:
    """Windows, padding and resized position tables each show at one of these. Small ones first."""
    height, width = traced
    sizes = [(height + _STRIDE, width + 3 * _STRIDE), (height // 2, width // 2)]
    if decides:
        sizes += [(height // 4, width // 4), (height + 1, width + 3), (height + 10, width + 20)]
        sizes += [own, (height + _STRIDE, width + _STRIDE)]
        if height * width <= _MOST_PIXELS_TO_DOUBLE:
            sizes.append((2 * height, 2 * width))
    return sorted(
        {size for size in sizes if min(size) > 0} - {traced}, key=lambda s: (np.prod(s), s)
    )


def _words(size: Size) -> str:
    return f"{size[0]} x {size[1]}"
