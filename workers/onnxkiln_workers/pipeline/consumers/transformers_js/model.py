"""A bundle as transformers.js will see it, or why it cannot."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph, Manifest
from onnxkiln_workers.exporters.bundle.preprocessing import PREPROCESSING, Preprocessing, Tokenizer
from onnxkiln_workers.targets.target import cannot_work
from onnxkiln_workers.targets.transformers_js import (
    NEWEST,
    WAY_OUT,
    versions_for,
    versions_with,
)

Modality = Literal["text", "image", "audio"]
_MAIN_INPUTS: dict[str, Modality] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}
_LAYOUTS = (["model.onnx"], ["encoder_model.onnx", "decoder_model_merged.onnx"])
# Of the library's feature extractors, those that give an attention mask.
_MASKING = ("Wav2Vec2", "SeamlessM4T", "Parakeet")
# Version 3.8 makes no cache but keys and values, except for this type.
_WITH_STATES_IN_3 = "lfm2"


@dataclass(frozen=True)
class Model:
    manifest: Manifest
    config: dict[str, Any]
    tokenizer: Tokenizer | None
    processor: dict[str, Any] | None

    @classmethod
    def of(cls, bundle: Bundle) -> "Model":
        kept = bundle.read(PREPROCESSING, Preprocessing)
        config = read_json(bundle.files / "config.json")
        return cls(bundle.manifest, config, kept.tokenizer, kept.processor)

    @property
    def task(self) -> str:
        return self.manifest.source.task

    @property
    def model_type(self) -> str:
        """For the text part of a multimodal checkpoint, not the source's."""
        return str(self.config.get("model_type"))

    @property
    def reads(self) -> set[Modality]:
        names = (each.name for each in self.manifest.graphs[0].inputs)
        return {_MAIN_INPUTS[name] for name in names if name in _MAIN_INPUTS}

    @property
    def generates(self) -> bool:
        return any(graph.logits for graph in self.manifest.graphs)

    @property
    def processor_class(self) -> str:
        settings = self.processor or {}
        name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
        name = str(name).removesuffix("Fast").removesuffix("Pil")
        former = name.replace("ImageProcessor", "FeatureExtractor")  # It has only that for some.
        return next((each for each in (name, former) if versions_with("processors", each)), name)

    @property
    def versions(self) -> tuple[str, ...]:
        """Of the library, those that know all of it."""
        versions = versions_for(self.task, self.model_type)
        if self.reads != {"text"}:
            versions = min(versions, versions_with("processors", self.processor_class), key=len)
        meanings = {each.meaning for graph in self.manifest.graphs for each in graph.inputs}
        if "state" in meanings and self.model_type != _WITH_STATES_IN_3:
            return versions[-1:]
        return versions

    def fed_to(self, graph: Graph) -> set[str]:
        """The inputs that the library can be relied on to give to that graph."""
        if graph.logits:
            names = {"input_ids", *(each.name for each in graph.inputs if each.is_cache)}
            if len(self.manifest.graphs) == 1:
                return names | {"attention_mask", "use_cache_branch"}
            mask = {"encoder_attention_mask"} if "text" in self.reads else set()
            return names | mask | {"encoder_hidden_states", "use_cache_branch"}
        names = {*_MAIN_INPUTS, "pixel_mask"}
        if "text" in self.reads:
            return names | {"attention_mask", "token_type_ids"}
        is_masked = self.processor_class.startswith(_MASKING) and not self.generates
        return names | {"attention_mask"} if is_masked else names


def refuse_misfits(bundle: Bundle) -> None:
    model = Model.of(bundle)
    versions_for(model.task, model.model_type)
    if reason := _misfit(model, bundle.files):
        name = model.manifest.source.model_id
        raise cannot_work(f"transformers.js cannot load {name}: {reason}. {WAY_OUT}")


def _misfit(model: Model, files: Path) -> str | None:
    graphs = model.manifest.graphs
    if (names := [graph.file for graph in graphs]) not in _LAYOUTS:
        return (
            "it reads one model.onnx, or an encoder with a merged decoder as Optimum exports them, "
            f"and this model has {', '.join(names)}"
        )
    if model.task == "feature-extraction" and "audio" in model.reads:
        return "no pipeline of its embeds sound"
    if model.reads != {"text"} and model.processor is None:
        return "the model has no image processor or feature extractor that could be loaded"
    if not model.versions:
        return f"it has no {model.processor_class[:80]}, up to version {NEWEST}"
    if "text" in model.reads or model.generates or model.task == "automatic-speech-recognition":
        if model.tokenizer is None:
            return "the model has no tokenizer that could be loaded"
        if model.tokenizer.definition is None and not (files / "tokenizer.json").exists():
            kind = model.tokenizer.settings["tokenizer_class"]
            return f"it needs a tokenizer.json, which the model lacks and {kind} cannot write"
    for graph in graphs:
        if graph.logits and not any(each.is_cache for each in graph.inputs):
            return f"it generates only on a cache, and {graph.file} has none"
        given, taken = model.fed_to(graph), {each.name for each in graph.inputs}
        if {"input_ids", "attention_mask"} <= taken:
            given.add("position_ids")  # The graph will count them.
        if unfed := [e.name for e in graph.inputs if e.name not in given and not e.has_default]:
            return f"it does not give {graph.file} the input {unfed[0][:80]}"
    return None


def read_json(path: Path) -> dict[str, Any]:
    """JavaScript reads no `Infinity` or `NaN`, which Python writes; they become null."""
    if not path.exists():
        return {}
    return json.loads(path.read_text(encoding="utf-8-sig"), parse_constant=lambda _: None)
