"""The passes' names, and their account of what they did to one graph."""

from typing import Literal, get_args

from pydantic import BaseModel, Field

Provider = Literal["cpu", "cuda"]
PassName = Literal[
    "clean-up",
    "rms-norm-fusion",
    "rotary-fusion",
    "attention-fusion",
    "expand-removal",
    "skip-unread-tokens",
    "skip-padding",
]
PASS_NAMES: tuple[PassName, ...] = get_args(PassName)  # in the order in which they run
# These leave every output as it was. The one other pass zeroes outputs at padded positions, so on
# a graph whose reader is unknown it runs only when named.
EXACT_PASSES: tuple[PassName, ...] = tuple(name for name in PASS_NAMES if name != "skip-padding")
EXPANDS_REMOVED = "Expands removed"  # among the `changes` of expand-removal


class AttentionBlock(BaseModel):
    name: str = Field(description="The name of its Softmax, or fused operator, in the input graph.")
    branch: str | None = Field(None, description="The `If` branch or loop body that holds it.")
    fused: bool
    operator: str | None = Field(None, description="What it was fused into.")
    reason: str | None = Field(None, description="Why it was left as it is, fused or not.")
    num_heads: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    mask: str | None = Field(None, description="How the fused operator masks, in words.")
    cache: Literal["none", "appended", "reused"] | None = Field(
        None, description="`appended`: the operator grows a KV cache; `reused`: it only reads one."
    )


class ExpandDecision(BaseModel):
    name: str
    branch: str | None = None
    removed: bool
    reason: str


class PassReport(BaseModel):
    name: PassName
    changes: dict[str, int] = Field(description="What the pass did, and how many times.")
    seconds: float


class GraphReport(BaseModel):
    file: str
    nodes_before: int
    nodes_after: int
    operators_before: dict[str, int]
    operators_after: dict[str, int]
    opsets: dict[str, int]
    passes: list[PassReport]
    attention: list[AttentionBlock]
    expands: list[ExpandDecision]
