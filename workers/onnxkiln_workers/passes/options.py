"""What a pass is told, and what it tells."""

from collections import Counter
from dataclasses import dataclass, field

from onnxkiln_workers.contract.graphs import AttentionBlock, ExpandDecision
from onnxkiln_workers.targets import CPU, Target


@dataclass(frozen=True)
class PassOptions:
    target: Target = CPU
    # Hints, used only for a block whose shapes leave its head count open.
    num_heads: int | None = None
    hidden_size: int | None = None
    # Whether the graph is known to be a model of one stack, which is worth a higher opset where the
    # target prefers the standard Attention.
    is_one_stack: bool = False
    # The inputs that are layers of a KV cache.
    caches: frozenset[str] = frozenset()


@dataclass
class Outcome:
    """What a pass did and what it declined; the report is built from this."""

    changes: Counter[str] = field(default_factory=Counter)
    attention: list[AttentionBlock] = field(default_factory=list)
    expands: list[ExpandDecision] = field(default_factory=list)
