"""Graphs with a config and a tokenizer or processor: their task, and how they generate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from transformers import CONFIG_MAPPING, PretrainedConfig

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.request import OptimizeRequest, Workload, check_logits
from onnxkiln_workers.contract.task_names import canonical_task
from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.answers import nan_share
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding, Reference
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.checkpoint.companions import stage_companions
from onnxkiln_workers.exporters.checkpoint.inspection import check_preprocessors
from onnxkiln_workers.exporters.checkpoint.loading import load_config, quiet
from onnxkiln_workers.exporters.checkpoint.preprocessors import load_preprocessors
from onnxkiln_workers.exporters.checkpoint.repository import Repository
from onnxkiln_workers.exporters.checkpoint.transformers5.config import translate_config
from onnxkiln_workers.exporters.inputs.cases import ONE_TOKEN, Sampler, parity_cases
from onnxkiln_workers.exporters.inputs.generator import MEANINGS
from onnxkiln_workers.exporters.inputs.layout import PAST, describe_graphs, input_names
from onnxkiln_workers.exporters.inputs.media import image_inputs
from onnxkiln_workers.exporters.inputs.signature import MODALITIES, part_config
from onnxkiln_workers.exporters.inputs.text import vocabulary_of
from onnxkiln_workers.exporters.onnx_source.probes import is_fixed
from onnxkiln_workers.exporters.onnx_source.probing import Prober
from onnxkiln_workers.exporters.onnx_source.reference import NoTask, calls_of, open_graphs
from onnxkiln_workers.exporters.onnx_source.survey import Survey
from onnxkiln_workers.pipeline.runtime.progress import counted
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner

# By what the model reads, then by the rank of its logits; 0 stands for an encoder with a decoder.
_TASKS = {
    "text": {
        0: ["text2text-generation"],
        2: ["text-classification"],
        3: ["token-classification", "fill-mask", "text-generation"],
    },
    "image": {0: ["image-to-text"], 2: ["image-classification"], 4: ["semantic-segmentation"]},
    "audio": {
        0: ["automatic-speech-recognition"],
        2: ["audio-classification"],
        3: ["automatic-speech-recognition", "audio-frame-classification"],
    },
}
# Where the graph leaves the choice, the end of the saved class's name makes it.
_CLASSES = {
    "MaskedLM": "fill-mask",
    "CausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "AudioFrameClassification": "audio-frame-classification",
}
_VECTORS = {
    "last_hidden_state",
    "token_embeddings",
    "sentence_embedding",
    "text_embeds",
    "image_embeds",
}
# Positions that are counted from the padding id start this early, if at all.
MAX_POSITION_OFFSET = 3


@dataclass
class GraphModel:
    """A `SourceModel`."""

    probers: list[Prober]
    task: str
    config: Any
    tokenizer: Any
    processor: Any
    last_logits: bool
    main_input: str
    parameters: int
    position_offset: int
    embeds_sentences: bool
    notes: list[str] = field(default_factory=list)
    has_towers = reads_padding = False

    @cached_property
    def graphs(self) -> tuple[Graph, ...]:
        random = {prober.graph.file: prober.graph.draws_random for prober in self.probers}
        graphs = describe_graphs(self.probers[0].folder, self)
        return tuple(replace(graph, draws_random=random[graph.file]) for graph in graphs)

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self, input_names(self.graphs))

    @cached_property
    def runner(self) -> GraphRunner:
        first = self.probers[0]
        return open_graphs(first.name, first.folder, self.graphs, first.target)

    @property
    def end_tokens(self) -> Any:
        ends = self.config.eos_token_id
        return np.ravel(part_config(self.config, "decoder").eos_token_id if ends is None else ends)

    def accepts(self, name: str) -> bool:
        return any(item.name == name for item in self.probers[0].graph.inputs)

    def greedy_tokens(self, inputs: Tensors, count: int, pad: int) -> np.ndarray:
        if self.sampler.signature.decoder == "causal":
            prompt, mask, inputs = inputs["input_ids"], inputs["attention_mask"], {}
        else:
            start = vocabulary_of(self, "decoder").prefix[:1] or [pad]
            prompt = np.array([start] * len(next(iter(inputs.values()))))
            mask = np.ones_like(prompt)
        first, room = prompt.shape[1], [(0, 0), (0, count - 1)]
        ids, mask = np.pad(prompt, room, constant_values=pad), np.pad(mask, room, constant_values=1)
        # The runner reads each call's tokens only when it comes to that call.
        decoding = Decoding(ids, mask, tuple(range(first, first + count)))
        calls = self.runner.run(Case("generated", inputs, decoding))
        if inputs:
            next(calls)
        ended = np.zeros(len(ids), bool)
        for place, call in zip(range(first, ids.shape[1]), calls, strict=False):
            ids[:, place] = np.where(ended, pad, call.outputs["logits"][:, -1].argmax(-1))
            ended |= np.isin(ids[:, place], self.end_tokens)
            if ended.all():
                return ids[:, :place]
        return ids

    def dummy_cases(self, name: str, batch: int) -> list[Case]:
        workload = Workload(name=name, batch_size=batch)
        return [prober.case(prober.at(workload)) for prober in self.probers]

    def dummy_encoder_inputs(self, batch: int) -> Tensors:
        return image_inputs(self, batch)

    def dummy_axes(self) -> dict[str, Any]:
        return {item.name: item.dims for item in self.probers[0].graph.inputs}

    def references(self) -> Iterator[Reference]:
        """What an older export refuses, such as several tokens on a cache, is left out."""
        refusals, checked = [], False
        for case in counted(parity_cases(self.sampler), "case"):
            reference = Reference(case, [])
            try:
                reference.calls.extend(calls_of(self.runner, case, self.graphs, self.last_logits))
            except MemoryError:
                raise
            except Exception as error:
                refusals.append(f"{case.name}: {one_line(error)}")
            if nan_share(reference):
                refusals.append(f"{case.name}: it gives NaN")
            elif len(reference.calls) > bool(case.inputs and case.decoding):
                checked |= case.name != ONE_TOKEN
                yield reference
        if not checked:
            raise NoTask(f"it refuses the inputs of {self.task} ({refusals[-1]})")
        if refusals:
            self.notes.append(
                f"The input graph refused {len(refusals)} of the parity cases, in whole or from "
                f"some call on; that much was left out ({refusals[0]})."
            )


@quiet()
def load_graph_model(
    request: OptimizeRequest, companions: Repository, files: Path, probers: list[Prober]
) -> GraphModel:
    """The tokenizer's and the processor's files are put into `files`."""
    try:
        config = _config(companions)
        check_preprocessors(companions, "optimum")
        stage_companions(companions, files)
        tokenizer, processor, notes = load_preprocessors(companions.name, files)
    except KilnError as error:
        if error.code not in (ErrorCode.INVALID_MODEL_FILE, ErrorCode.NEEDS_REMOTE_CODE):
            raise
        raise NoTask(
            f"its config, tokenizer or processor does not load ({error.message})"
        ) from error
    if tokenizer is None and processor is None:
        raise NoTask("it has no usable tokenizer or processor")
    surveys = [prober.survey for prober in probers]
    main = _main_input(surveys)
    has_cache = any(item.is_cache for survey in surveys for item in survey.inputs)
    tasks = _tasks(config, main, surveys, has_cache)
    task = canonical_task(request.task) if request.task else tasks[0]
    if task not in tasks:
        raise KilnError(
            ErrorCode.UNSUPPORTED_TASK,
            f"{companions.name} was exported for {' or '.join(tasks)}, and a graph's task cannot "
            f"be changed to {task}. Leave the task out.",
        )
    check_logits(request.logits, task)
    if request.logits == "last" and not has_cache:
        raise KilnError(
            ErrorCode.INVALID_VALUE,
            "Last-token logits need a graph with a cache, and this one has none. Leave logits out.",
        )
    # Such a model has a CumSum in place of a Range.
    offset = (config.pad_token_id or 0) + 1 if "CumSum" in surveys[0].operators else 0
    return GraphModel(
        probers,
        task,
        config,
        tokenizer,
        processor,
        last_logits=request.logits == "last" or surveys[-1].outputs.get("logits", ())[1:-1] == (1,),
        main_input=main,
        parameters=max(1, sum(survey.parameters for survey in surveys)),
        position_offset=offset if 0 < offset <= MAX_POSITION_OFFSET else 0,
        embeds_sentences="sentence_embedding" in surveys[0].outputs,
        notes=notes,
    )


def _config(companions: Repository) -> PretrainedConfig:
    settings = companions.read_json("config.json")
    try:
        if settings["model_type"] not in CONFIG_MAPPING:
            # The graph needs no code, and sizes and token ids have the same names everywhere.
            return PretrainedConfig(**settings)
        with TemporaryDirectory() as scratch:
            return load_config(companions.name, translate_config(settings), Path(scratch))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise NoTask(f"its config.json is not valid ({one_line(error)})") from error


def _main_input(surveys: Sequence[Survey]) -> str:
    for item in (item for survey in surveys for item in survey.inputs):
        if item.name.startswith(PAST) or item.name in ("use_cache_branch", "encoder_hidden_states"):
            continue
        if item.name not in (*MEANINGS, *MODALITIES, "pixel_mask"):
            raise NoTask(f"no tokenizer or processor gives its input {item.name}")
        if item.dtype != ("int64" if item.meaning != "data" else "float32"):
            raise NoTask(f"its input {item.name} has the type {item.dtype}")
    main = next((item for item in surveys[0].inputs if item.name in MODALITIES), None)
    if main is None:
        raise NoTask("it has no input for text, images or sound")
    if is_fixed(main.dims[:1]) or (main.meaning == "ids" and is_fixed(main.dims[1:])):
        raise NoTask(f"its input {main.name} has a fixed size")
    return main.name


def _tasks(config: Any, main: str, surveys: Sequence[Survey], has_cache: bool) -> list[str]:
    """Those that the graphs' inputs and outputs allow, the likeliest first."""
    outputs, reads = surveys[-1].outputs, MODALITIES[main]
    if reads == "text" and not hasattr(part_config(config, "encoder"), "vocab_size"):
        raise NoTask("its config.json has no vocab_size")
    if any(item.name == "encoder_hidden_states" for survey in surveys for item in survey.inputs):
        is_whole = "last_hidden_state" in surveys[0].outputs and "logits" in outputs
        if not (is_whole and config.is_encoder_decoder):
            raise NoTask("its graphs are not an encoder and a decoder with logits")
        return _TASKS[reads][0]
    if has_cache:
        writes_cache = any(name.startswith("present.") for name in outputs)
        if reads != "text" or "logits" not in outputs or not writes_cache:
            raise NoTask("it has a cache, and not the outputs of text-generation")
        return ["text-generation"]
    if {"start_logits", "end_logits"} <= outputs.keys():
        return ["question-answering"]
    if "logits" not in outputs and _VECTORS & outputs.keys():
        return ["feature-extraction"]
    logits = outputs.get("logits")
    if not logits or len(logits) not in _TASKS[reads]:
        raise NoTask("its outputs are those of no task that has samples")
    classes = tuple(map(str, config.architectures or ()))
    likely = [task for end, task in _CLASSES.items() if any(c.endswith(end) for c in classes)]
    if logits[-1] == getattr(config, "vocab_size", None) and not likely:
        likely = ["fill-mask"]
    return sorted(_TASKS[reads][len(logits)], key=lambda task: task not in likely)
