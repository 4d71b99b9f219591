"""Compare through sentence-transformers: the source in PyTorch, the artifact in its ONNX backend.

That covers what no graph holds: prompts, truncation, the modules, an activation. The library is
imported only here, and only when it is called.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.agreement import (
    MAX_BOUND,
    TF32_BOUND,
    Finding,
    compare,
    expect,
    judge,
    soundness,
)
from onnxkiln_workers.exporters.bundle.stored import Array
from onnxkiln_workers.exporters.checkpoint.sentence_stack import Stack
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.pipeline.runtime.progress import doing
from onnxkiln_workers.pipeline.runtime.sessions import within_the_cpu_limit

_QUESTION = "When was the kiln lit?"
# Of unequal lengths, and with capitals, which a model may lower.
_TEXTS = ("Clay dries.", "The potter lit the KILN well before dawn, then waited.", "Glaze runs.")
_LONG = "a text past its limit"
# A longer limit is not tried, as it takes minutes and gigabytes on a large model.
_MAX_TOKENS = 1024
# Each prompt is one more batch, and some models have dozens.
_MAX_PROMPTS = 3


@dataclass(kw_only=True)
class SentenceModel(TorchModel):
    stack: Stack
    folder: Path  # staged, with the weights


@dataclass(frozen=True)
class Call:
    name: str
    method: str
    texts: list[str]  # none for a model that reads images
    options: dict[str, str]


@dataclass(frozen=True)
class Answers:
    library: str
    calls: list[tuple[Call, Array]]


def library_note(stack: Stack, config: Any) -> str:
    if _has_a_decoder(config):
        return (
            f"The ONNX backend of {stack.library} cannot feed this model's decoder, so it was not "
            "compared. Run the graph itself, as the snippet does."
        )
    load = f'`sentence_transformers.{stack.library}(folder, backend="onnx")`'
    if stack.has_sentence_head:
        return f"{load} loads the artifact with the source's settings."
    return f"The graph ends with the encoder. {load} applies the source's modules and settings."


def _has_a_decoder(config: Any) -> bool:
    """The library drops a T5's, and so does the export."""
    encoder = type(config).__name__.removesuffix("Config") + "EncoderModel"
    return bool(config.is_encoder_decoder) and not hasattr(transformers, encoder)


def source_answers(source: SentenceModel, notes: list[str]) -> Answers | None:
    stack = source.stack
    if _has_a_decoder(source.config):
        return None
    if not (
        source.tokenizer is not None if stack.reads_text else source.main_input == "pixel_values"
    ):
        notes.append(
            f"{stack.library} was not compared: the model has no tokenizer, and takes no images."
        )
        return None
    doing("running sentence-transformers")
    attention = {"attn_implementation": source.config._attn_implementation}
    try:
        model = _load(stack.library, source.folder, "torch", attention)
        calls = [(call, _answer(model, call)) for call in _calls(stack, model)]
    except (MemoryError, OSError):
        raise
    except Exception as error:
        name = stack.repository.name
        raise KilnError(
            ErrorCode.INVALID_MODEL_FILE,
            f"{stack.library} cannot run {name} as its modules.json describes it "
            f"({one_line(error).replace(str(source.folder), name)}). Save it again, or for its "
            "encoder alone name a copy of its folder without modules.json.",
        ) from error
    # Only where the limit was set: by itself, the library takes one that RoBERTa cannot reach.
    limit = model.max_seq_length or np.inf
    positions = getattr(source.config, "max_position_embeddings", np.inf) - source.position_offset
    if stack.reads_text and limit <= min(_MAX_TOKENS, positions):
        first = calls[0][0]
        long = Call(_LONG, first.method, [" ".join(_TEXTS * (int(limit) // 10 + 1))], first.options)
        calls.append((long, _answer(model, long)))
    return Answers(stack.library, calls)


def compare_library(
    wanted: Answers, folder: Path, provider: Provider, exact: bool
) -> list[ParityCase]:
    doing("running sentence-transformers")
    # The parity cases hold the graph to the model's own noise; a lost setting is far past this.
    bound = TF32_BOUND if provider == "cuda" else MAX_BOUND
    # Without `export`, the library would quietly export a model whose graph it does not find.
    options = {"provider": f"{provider.upper()}ExecutionProvider", "export": False}
    lines = []
    try:
        with within_the_cpu_limit():
            model = _load(wanted.library, folder, "onnx", options, provider)
        for call, answer in wanted.calls:
            finding = (compare if exact else soundness)(_answer(model, call), expect(answer))
            lines.append(judge(f"{wanted.library}.{call.method}", call.name, [finding], bound))
    except MemoryError:
        raise
    except Exception as error:
        cause = one_line(error).replace(str(folder), ".")
        lines.append(judge(wanted.library, "the run", [Finding(None, cause)]))
    return lines


def _load(
    library: str, folder: Path, backend: str, options: dict[str, Any], device: str = "cpu"
) -> Any:
    import sentence_transformers

    return getattr(sentence_transformers, library)(
        str(folder),
        backend=backend,
        device=device,
        trust_remote_code=False,
        local_files_only=True,
        model_kwargs=options,
    )


def _calls(stack: Stack, model: Any) -> list[Call]:
    method = "predict" if stack.library == "CrossEncoder" else "encode"
    # An encoder alone makes no embedding of a sentence.
    alone = method == "encode" and len(stack.modules) == 1
    options = {"output_value": "token_embeddings"} if alone else {}
    if not stack.reads_text:
        return [Call("two images", method, [], options)]
    prompts = [name for name, text in model.prompts.items() if text][:_MAX_PROMPTS]
    return [
        Call("a padded batch", method, list(_TEXTS), options),
        *(
            Call(f"prompt {number}", method, list(_TEXTS), options | {"prompt_name": name})
            for number, name in enumerate(prompts, 1)
        ),
    ]


def _answer(model: Any, call: Call) -> np.ndarray:
    drawings = (Image.radial_gradient, Image.linear_gradient)
    inputs: list[Any] = call.texts or [draw("L").convert("RGB") for draw in drawings]
    batch: list[Any] = (
        [(_QUESTION, each) for each in inputs] if call.method == "predict" else inputs
    )
    result = getattr(model, call.method)(batch, show_progress_bar=False, **call.options)
    tensor = torch.cat(result) if isinstance(result, list) else torch.as_tensor(result)
    return tensor.to_dense().float().cpu().numpy()
