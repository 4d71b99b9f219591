"""Token ids that fit a model: from prose where it has a tokenizer, generated where it has none."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.manifest import Input
from onnxkiln_workers.exporters.inputs.emitted import emitted_inputs
from onnxkiln_workers.exporters.inputs.generator import MEANINGS, Content, fill
from onnxkiln_workers.exporters.inputs.signature import part_config
from onnxkiln_workers.exporters.inputs.source_model import SourceModel

PROSE = (
    "The kiln was lit before dawn, and by noon the shelves inside glowed orange. "
    "Marta had stacked 140 bowls, nine jugs and a teapot that nobody had ordered. "
    "Would the blue glaze run? It had in March, when the wind came from the sea. "
    "Her brother, who drives the bus between Porto and Braga, said that worrying never cooled "
    "anything. Prices rose by 3.5% last year, yet the café on the square still buys its cups here. "
    "A good firing is mostly waiting: you check the cones, write down the temperature, and eat. "
    "On Tuesday a customer wrote, 'The plates are lovely, but the parcel was late and one broke.' "
    "Clay shrinks as it dries because water leaves the gaps between its particles. "
    "After two days they opened the door, brick by brick, and found that almost all was well."
)
# Fewer distinct tokens than this make too dull a sample: the tokenizer does not know this prose.
MIN_DISTINCT_TOKENS = 16
ROW_STRIDE = 37  # each row starts at another place in the prose
TEXT_INPUTS = (
    *("input_ids", "attention_mask", "token_type_ids", "position_ids", "global_attention_mask"),
    *("decoder_input_ids", "decoder_attention_mask"),
)

Part = Literal["encoder", "decoder"]


@dataclass(frozen=True)
class Vocabulary:
    """Ordinary tokens to draw from, and the special ones around them."""

    stream: np.ndarray
    prefix: list[int]
    suffix: list[int]
    pad: int

    def fill(self, mask: np.ndarray) -> np.ndarray:
        """Ids for a batch: a text at each row's real positions, and the padding id elsewhere."""
        ids = np.full(mask.shape, self.pad, np.int64)
        for row, real in enumerate(mask.astype(bool)):
            length = int(real.sum())
            count = max(0, length - len(self.prefix) - len(self.suffix))
            body = self.stream.take(np.arange(count) + row * ROW_STRIDE, mode="wrap")
            ids[row, real] = [*self.prefix, *body, *self.suffix][-length:]
        return ids


def vocabulary_of(source: SourceModel, part: Part) -> Vocabulary:
    config = part_config(source.config, part)
    size = _vocabulary_size(source, part)
    bos, pad, eos = (_token(config, f"{n}_token_id", size) for n in ("bos", "pad", "eos"))
    stream, prefix, suffix = _tokenized(source.tokenizer, token_ids(source, part))
    if len(set(stream)) < MIN_DISTINCT_TOKENS:
        ordinary = np.setdiff1d(np.arange(size), [*bos, *pad, *eos])
        stream = np.random.default_rng(0).choice(ordinary, 1021).tolist()
        prefix, suffix = [], eos
    if source.has_towers and token_ids(source, part):  # It may read the padding.
        pad = _token(source.tokenizer, "pad_token_id", size) or pad
    if part == "decoder":
        suffix = []
        if source.config.is_encoder_decoder:
            prefix = _token(source.config, "decoder_start_token_id", size) or bos or pad
    return Vocabulary(np.array(stream), prefix, suffix, (pad or eos or [0])[0])


def text_inputs(
    source: SourceModel, vocabulary: Vocabulary, mask: np.ndarray, names: Collection[str]
) -> Tensors:
    """The inputs of a model that reads text in one call; `names` are its graph's."""
    return inputs_around(source, vocabulary.fill(mask), mask, names)


def inputs_around(
    source: SourceModel, ids: np.ndarray, mask: np.ndarray, names: Collection[str]
) -> Tensors:
    wanted = {"input_ids", *names, *filter(source.accepts, ["attention_mask"])}
    wanted |= emitted_inputs(source) & {"token_type_ids"}
    if source.has_towers and "attention_mask" not in names and not _is_masked(source, names):
        wanted.discard("attention_mask")
    types, inputs = getattr(source.config, "type_vocab_size", None), {}
    for name in (name for name in TEXT_INPUTS if name in wanted):
        content = Content(np.ones_like(mask) if name.startswith("decoder") else mask, ids)
        item = Input(name, MEANINGS[name], "int64", (None, None), table=types)
        inputs[name] = fill(item, mask.shape, content)
    return inputs


def _is_masked(source: SourceModel, names: Collection[str]) -> bool:
    """Where padding is read, a mask changes the embedding; SigLIP's tokenizer gives none."""
    if not source.reads_padding:
        return True
    if "input_ids" in names:  # The graph has been exported, and takes none.
        return False
    return source.tokenizer is None or "attention_mask" in emitted_inputs(source)


def token_ids(source: SourceModel, part: Part, text: str = PROSE) -> list[int]:
    """Empty unless the model has a tokenizer that turns plain text into ids in its vocabulary."""
    if source.tokenizer is None:
        return []
    # A call changes a fast tokenizer's truncation and padding, which are saved with the artifact.
    tokenizer = deepcopy(source.tokenizer)
    try:
        ids = tokenizer(text, verbose=False)["input_ids"]
    except Exception:  # some want words and boxes, or a language, and not plain text
        return []
    return ids if max(ids, default=0) < _vocabulary_size(source, part) else []


def _vocabulary_size(source: SourceModel, part: Part) -> int:
    config = part_config(source.config, part)
    return (part == "decoder" and getattr(config, "decoder_vocab_size", None)) or config.vocab_size


def _tokenized(tokenizer: Any, ids: list[int]) -> tuple[list[int], list[int], list[int]]:
    """The ordinary tokens among `ids`, and the special ones before and after them."""
    if not ids:
        return [], [], []
    special = {*tokenizer.all_special_ids} - {tokenizer.unk_token_id}
    special |= {tokenizer.bos_token_id, tokenizer.eos_token_id}
    ordinary = [index for index, token in enumerate(ids) if token not in special]
    if not ordinary:
        return [], [], []
    return [ids[index] for index in ordinary], ids[: ordinary[0]], ids[ordinary[-1] + 1 :]


def _token(config: Any, name: str, size: int) -> list[int]:
    """The token as a list of one, or an empty list."""
    value = getattr(config, name, None)
    values = value if isinstance(value, list) else [value]
    return [token for token in values if isinstance(token, int) and 0 <= token < size][:1]
