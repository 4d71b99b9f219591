"""A loaded model, called as transformers 5 wants. What it answers is the reference for parity."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from onnxkiln_workers.exporters.bundle.agreement import Tensors, expect
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding
from onnxkiln_workers.exporters.inputs.signature import Signature
from onnxkiln_workers.exporters.pytorch.model import Answers, LoadedModel, as_torch
from onnxkiln_workers.exporters.pytorch.reference import real_positions
from onnxkiln_workers.exporters.traced.cache import has_states
from onnxkiln_workers.exporters.traced.dummies import dummy_inputs, free_axes

TorchTensors = dict[str, torch.Tensor]
_INNER = ("hidden_states", "attentions")


@dataclass
class TracedModel(LoadedModel):
    # Those of `hidden_states` and `attentions` that the request asks for.
    further: tuple[str, ...] = ()
    fuses_experts: bool = True  # whether the target has onnxruntime's MoE

    def __post_init__(self) -> None:
        super().__post_init__()
        # At the first call, undoing its changes would leave the hooks and forget that they exist.
        for part in self.model.modules() if self.further else ():
            if isinstance(part, PreTrainedModel):
                maybe_install_capturing_hooks(part)

    @cached_property
    def options(self) -> dict[str, bool]:
        return {f"output_{name}": True for name in self.further}

    def whole(self, inputs: TorchTensors) -> TorchTensors:
        """The outputs of a model that does not generate, by their names in the graph."""
        uncached = {"use_cache": False} if self.accepts("use_cache") else {}
        result = self.model(**inputs, **uncached, **self.options)
        if self.sentence_head is None:
            # An encoder may give a shortened mask, and one name cannot stand for both.
            return {f"output_{n}" if n in inputs else n: value for n, value in self.named(result)}
        hidden = result["last_hidden_state"]
        embedding = self.sentence_head(hidden, inputs["attention_mask"])
        return {"last_hidden_state": hidden, "sentence_embedding": embedding, **self.asked(result)}

    def named(self, result: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in result.items():
            if name.endswith(_INNER) and not name.endswith(self.further):
                continue
            if torch.is_tensor(value):
                yield name, value
            elif isinstance(value, list | tuple):
                yield from self.named({f"{name}.{n}": item for n, item in enumerate(value)})

    def asked(self, result: Mapping[str, Any], prefix: str = "") -> TorchTensors:
        """The further outputs in a result."""
        inner = {prefix + n: value for n, value in result.items() if n.endswith(self.further)}
        return {name: value for name, value in self.named(inner) if not name.endswith(_INNER)}

    def outputs(self, case: Case) -> Tensors:
        return {name: value.numpy() for name, value in self.whole(as_torch(case.inputs)).items()}

    def encode(self, inputs: TorchTensors) -> Any:
        return self.model.get_encoder()(**inputs, **self.options)

    def step(self, inputs: Mapping[str, Any], cache: Any, use_cache: bool = True) -> Any:
        """One call of a decoder."""
        given = {} if cache is None else {"cache": cache}
        return self.model(**inputs, **given, use_cache=use_cache, **self.options)

    def decode(self, signature: Signature, case: Case, names: Collection[str]) -> Answers:
        assert case.decoding is not None
        answers: Answers = []
        context: dict[str, Any] = {}
        if signature.decoder == "cross":
            encoded = self.encode(inputs := as_torch(case.inputs))
            hidden = encoded.last_hidden_state.numpy()
            real = real_positions(self, signature, case, "last_hidden_state", hidden)
            answers.append({"last_hidden_state": expect(hidden, real)})
            context = {"encoder_outputs": encoded, "attention_mask": inputs.get("attention_mask")}
        cache, is_cached = None, any(name.startswith("past_") for name in names)
        for start, end in case.decoding.spans():
            first = 0 if cache is None else start
            given = context | self._tokens(case.decoding, first, end, bool(context))
            result = self.step(given, cache, is_cached)
            # Some layers forget their state when they are given several tokens on it. Reading
            # the whole text again is what a cache must equal.
            cache = result.get("cache") if is_cached else None
            cache = None if has_states(cache) else cache
            answers.append(self._expected(result, case.decoding, first, start, end))
        return answers

    def _tokens(self, decoding: Decoding, start: int, end: int, is_cross: bool) -> TorchTensors:
        given = decoding.inputs(start, end)
        if is_cross:
            return as_torch({"decoder_input_ids": given["ids"]})
        positions = {"position_ids": given["positions"]} if self.accepts("position_ids") else {}
        return as_torch({"input_ids": given["ids"], "attention_mask": given["mask"], **positions})

    def _expected(self, result: Any, decoding: Decoding, first: int, start: int, end: int) -> Any:
        real, kept = decoding.mask[:, start:end], slice(-1 if self.last_logits else 0, None)
        logits = result["logits"][:, start - first :].numpy()
        expected = {"logits": expect(logits[:, kept], real[:, kept])}
        for name, value in self.asked(result).items():
            if "attentions" in name and not name.startswith("encoder"):
                expected[name] = expect(value[:, :, start - first :].numpy(), real[:, None])
            elif not name.startswith("encoder"):
                expected[name] = expect(value[:, start - first :].numpy(), real)
        return expected

    def dummy_cases(self, name: str, batch: int) -> list[Case]:
        return [Case(name, self.dummy_encoder_inputs(batch), file="model.onnx")]

    def dummy_encoder_inputs(self, batch: int) -> dict[str, np.ndarray]:
        return dummy_inputs(self, batch, 21)

    def dummy_axes(self) -> dict[str, Any]:
        return free_axes(dummy_inputs(self, 2, 16), dummy_inputs(self, 3, 11), {})
