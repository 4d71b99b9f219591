"""What a bundle says of itself. No later stage reads a role from a file's name or a tensor's."""

from dataclasses import dataclass, field
from typing import Literal

from onnxkiln_workers.contract.graphs import PASS_NAMES, PassName
from onnxkiln_workers.contract.report import Source
from onnxkiln_workers.exporters.bundle.agreement import BOUND

Producer = Literal["optimum", "traced", "onnx_source"]
# A `decoder` serves every call. Where there are two, one serves the first call and one the rest.
Role = Literal["model", "encoder", "decoder", "first decoder", "cached decoder"]
Meaning = Literal[
    "data",
    "ids",
    "token types",
    "mask",
    "global mask",  # the tokens that attend everywhere
    "positions",  # which count real tokens only
    "cache positions",  # which count padding too
    "lengths",
    "flag",  # in a decoder: whether the call has a cache
    "cache",
    "cross cache",  # the first call writes it, and later ones only read it
    "state",  # of a convolution or a recurrence: it has a fixed size, and begins as zeros
    "encoder states",
    "encoder mask",
]


@dataclass(frozen=True)
class Input:
    name: str
    meaning: Meaning
    dtype: str  # numpy's name
    # A fixed size, the name of a free axis, or None for a free axis without one.
    dims: tuple[int | str | None, ...]
    # For a cache, the output that feeds it; for a decoder's view of the encoder, that tensor.
    fed_by: str | None = None
    table: int | None = None  # the rows of the smallest table that its values index
    is_sound: bool = False  # a waveform, hundreds of whose samples make one position
    is_sequence: bool = False  # of such tensors
    is_optional: bool = False
    has_any_rank: bool = False
    has_default: bool = False  # an initializer, so that a feed may leave it out
    longest: int | None = None  # the most tokens in a row, where the graph refuses more

    @property
    def is_cache(self) -> bool:
        return self.meaning in ("cache", "cross cache", "state")

    @property
    def holds_keys(self) -> bool:
        return self.is_cache and self.meaning != "state"


@dataclass(frozen=True)
class Graph:
    file: str
    role: Role
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...] = ()
    logits: str | None = None  # of a decoder: the output with the next tokens' scores
    # For the passes, where the shapes do not tell.
    num_heads: int | None = None
    hidden_size: int | None = None
    is_one_stack: bool = False
    # The head count and size of the empty first cache that the artifact's loader makes.
    loader_cache: tuple[int, int] | None = None
    draws_random: bool = False


@dataclass(frozen=True)
class Manifest:
    producer: Producer
    source: Source
    graphs: tuple[Graph, ...]  # an encoder comes before its decoder
    # The parity cases' keys in the bundle, and each output's largest magnitude in any of them.
    cases: tuple[str, ...]
    peaks: dict[str, float]
    # The model card's Python snippet; empty where no card is written.
    snippet: str
    bound: float = BOUND
    # Where `snippet` generates in the artifact's own loader: the same in Optimum's class.
    optimum_snippet: str = ""
    # Whether the cases expect the logits of each call's last token alone.
    last_logits: bool = False
    passes: tuple[PassName, ...] = PASS_NAMES  # that run unless the request names others
    versions: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # Parts of the one graph, each with one output, that get a file too. No build has them until it
    # is chosen, so their snippet runs only then.
    towers: tuple[Graph, ...] = ()
