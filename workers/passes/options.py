"""What a pass is told, and what it tells."""

from collections import Counter
from dataclasses import dataclass, field

from workers.contract.graphs import AttentionBlock, ExpandDecision, Provider


@dataclass(frozen=True)
class PassOptions:
    provider: Provider = "cpu"
    # Hints, used only for a block whose shapes leave its head count open.
    num_heads: int | None = None
    hidden_size: int | None = None


@dataclass
class Outcome:
    """What a pass did and what it declined; the report is built from this."""

    changes: Counter[str] = field(default_factory=Counter)
    attention: list[AttentionBlock] = field(default_factory=list)
    expands: list[ExpandDecision] = field(default_factory=list)
