"""Run a case through the graphs of a folder in Optimum's layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding
from onnxkiln_workers.pipeline.runtime.binding import run_once
from onnxkiln_workers.pipeline.runtime.sessions import numpy_type, open_session

MERGED_DECODER = "decoder_model_merged.onnx"
FIRST_DECODER, CACHED_DECODER = "decoder_model.onnx", "decoder_with_past_model.onnx"
PAST, PRESENT = "past_key_values.", "present."


@dataclass(frozen=True)
class Call:
    session: ort.InferenceSession
    feed: Tensors
    outputs: Tensors


def graph_files(folder: Path) -> list[Path]:
    """The graphs that Optimum's loader opens: a merged decoder stands for its two halves."""
    unused = {FIRST_DECODER, CACHED_DECODER} if (folder / MERGED_DECODER).is_file() else set()
    return sorted(path for path in folder.glob("*.onnx") if path.name not in unused)


class ExportedModel:
    def __init__(self, folder: Path, provider: Provider, *, timed: bool = False) -> None:
        self.sessions = {
            path.name: open_session(path, provider, timed=timed) for path in graph_files(folder)
        }
        if not self.sessions:
            raise ValueError("the folder holds no ONNX file")
        # Fed to every call of a graph that has an input of that name.
        self.settings: Tensors = {}

    @property
    def input_names(self) -> frozenset[str]:
        return frozenset(i.name for session in self.sessions.values() for i in session.get_inputs())

    def run(self, case: Case) -> Iterator[Call]:
        """The encoder or whole model, then each call of the decoder.

        A decoder's outputs include the cache that it was given and did not write again.
        """
        context: Tensors = {}
        if case.inputs:
            inputs = {case.renamed.get(name, name): value for name, value in case.inputs.items()}
            call = _call(self._session(case.file), inputs | self.settings)
            yield call
            if case.decoding is not None:
                context["encoder_hidden_states"] = call.outputs["last_hidden_state"]
                if "attention_mask" in inputs:
                    context["encoder_attention_mask"] = inputs["attention_mask"]
        if case.decoding is not None:
            yield from self._decode(case.decoding, context)

    def _decode(self, decoding: Decoding, context: Tensors) -> Iterator[Call]:
        cache: Tensors = {}
        for start, end in decoding.spans():
            # A graph without a cache reads the whole sequence again.
            inputs = context | decoding.inputs(start if cache else 0, end)
            inputs["use_cache_branch"] = np.array([bool(cache)])
            names = (CACHED_DECODER, FIRST_DECODER) if cache else (FIRST_DECODER,)
            session = self._session(MERGED_DECODER, *names, "model.onnx")
            if cache:
                inputs |= {name.replace(PRESENT, PAST): value for name, value in cache.items()}
            else:
                inputs |= _empty_cache(session, len(decoding.ids))
            call = _call(session, inputs | self.settings)
            logits = call.outputs["logits"][:, 0 if cache else start :]
            # On a cache, a merged decoder returns placeholders for the cross-attention's part.
            kept = {name: value for name, value in cache.items() if ".encoder." in name}
            cache = {k: v for k, v in call.outputs.items() if k.startswith(PRESENT)} | kept
            yield Call(session, call.feed, {**call.outputs, "logits": logits, **cache})

    def _session(self, *files: str) -> ort.InferenceSession:
        for file in files:
            if file in self.sessions:
                return self.sessions[file]
        raise ValueError(f"the folder holds no {files[0]}")


def _call(session: ort.InferenceSession, inputs: Tensors) -> Call:
    feed = {item.name: inputs[item.name] for item in session.get_inputs() if item.name in inputs}
    names = [item.name for item in session.get_outputs()]
    return Call(session, feed, dict(zip(names, run_once(session, feed), strict=True)))


def _empty_cache(session: ort.InferenceSession, batch: int) -> Tensors:
    def shape(declared: list[Any]) -> list[int]:
        # Head counts and sizes are symbolic only in graphs that take an empty cache of any shape.
        sizes = [size if isinstance(size, int) else 1 for size in declared]
        sizes[0], sizes[-2] = batch, 0
        return sizes

    return {
        item.name: np.zeros(shape(item.shape), numpy_type(item.type))
        for item in session.get_inputs()
        if item.name.startswith(PAST)
    }
