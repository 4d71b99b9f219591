"""Which form each weight takes at a precision, and the shortcuts that are tried first."""

from dataclasses import dataclass, replace
from statistics import median

from onnxkiln_workers.contract.accuracy import Precision
from onnxkiln_workers.passes.quantize.encoding import Encoded, Format
from onnxkiln_workers.passes.quantize.experts import EncodedExperts, Experts
from onnxkiln_workers.passes.quantize.rescoring import fits_beside_its_logits, is_head
from onnxkiln_workers.passes.quantize.weights import Weight
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.targets import since

# A static scale is tried where its steps are at most this many times those of a token's own.
_COARSEST = 4.0
# How coarse a head's 4-bit draft counts in int8: it is in the half that is given up first.
_DRAFT = 3.0
# The share of a decoder's weights from which that pays. SmolLM2's head is a fifth of them, and a
# draft of it doubles the divergence.
_LARGE_HEAD = 1 / 3
# The outputs for each input from which a decoder's layer pays for a scale for each token.
# Without VNNI, that integer product reads a prompt twice as fast as blocks do.
_WIDE = 4
# Split, Squeeze and Unsqueeze take their sizes as inputs from this opset on.
_OPSET = 13


@dataclass(frozen=True)
class Host:
    """The graph that holds a weight."""

    file: str
    opset: int
    multiplied: int  # the parameters of all its products


class Formats:
    """A shortcut rounds more coarsely, and is faster: one static scale in an encoder, an integer
    product in place of blocks in a decoder's wide layers, or a 4-bit draft of its head."""

    def __init__(self, check: AccuracyCheck) -> None:
        self._target, self._samples, self._graphs = check.target, check.samples, check.graphs
        self._limit = 0.0
        self._taken: list[float] = []  # how coarse each shortcut is, since the limit was set

    def allow_shortcuts(self, allowed: bool) -> None:
        self._limit, self._taken = _COARSEST * allowed, []

    def drop_shortcuts(self) -> bool:
        """The coarser half, and the next time the rest. False if there were none."""
        taken, self._taken = self._taken, []
        self._limit = median(set(taken)) if taken and self._limit == _COARSEST else 0.0
        return bool(taken)

    def of(
        self, host: Host, weight: Weight | Experts, outputs: int, precision: Precision
    ) -> Format:
        """`outputs` are those of all the weights that read its activations."""
        target, in_steps = self._target, self._is_read_in_steps(host.file, weight)
        if not target.has_own_operators:  # A step is bound by reading the weights.
            return Format(8, in_blocks=False, qdq="weights" if in_steps else "both")
        in_blocks = (in_steps or target.quantizes_in_blocks) and target.has(since.BLOCKS_OF_8_BITS)
        format = Format(4, in_blocks=True) if precision == "int4" else Format(8, in_blocks)
        if not (in_steps and isinstance(weight, Weight) and host.opset >= _OPSET):
            return format
        is_causal = self._samples.decoder == "causal"
        if is_head(weight):
            has_lookup = format.in_blocks and target.has(since.BLOCK_LOOKUP)
            can_rescore = has_lookup and target.rescores_head and fits_beside_its_logits(weight)
            is_large = weight.parameters >= _LARGE_HEAD * host.multiplied
            if can_rescore and (format.bits == 4 or (is_large and self._take(_DRAFT))):
                return Format(4, in_blocks=True, is_rescored=True)
            return replace(format, is_rescored=can_rescore and is_causal)
        is_wide = not weight.lookups and outputs >= _WIDE * len(weight.matrix_IO)
        if in_blocks and is_causal and is_wide and not target.quantizes_in_blocks and self._take(1):
            format = Format(8, in_blocks=False)
        return replace(format, shares_calls=True)

    def with_scale(self, encoded: Encoded | EncodedExperts) -> Encoded | EncodedExperts:
        """Static, where calibration can be trusted with a range and that is not too coarse."""
        if isinstance(encoded, EncodedExperts):
            return encoded
        format, span = encoded.format, encoded.span
        if format.in_blocks or format.qdq or span is None or self._samples.decoder == "causal":
            return encoded
        return replace(encoded, is_static=self._sees_real_inputs and self._take(span.coarseness))

    def _take(self, coarseness: float) -> bool:
        if is_allowed := coarseness < self._limit:
            self._taken.append(coarseness)
        return is_allowed

    @property
    def _sees_real_inputs(self) -> bool:
        """Built-in images and sounds are unlike real ones, and the check would not show it."""
        meanings = {each.meaning for each in self._graphs[0].inputs}
        return self._samples.source == "request" or ("ids" in meanings and "data" not in meanings)

    def _is_read_in_steps(self, file: str, weight: Weight | Experts) -> bool:
        # A merged decoder multiplies the encoder's states in its first call alone, all at once.
        role = next(graph.role for graph in self._graphs if graph.file == file)
        branches = {product.graph for product in weight.products}
        return self._samples.decoder == "causal" or ("decoder" in role and len(branches) != 1)
