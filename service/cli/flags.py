"""The flags that stand for a request's fields.

Only their types are read here. The request judges them, so a mistake has the code that REST gives.
"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A Hub id, a Hub URL or a local folder.")]
Task = Annotated[
    str | None, Option(metavar="T", help="Such as text-classification. Default: inferred.")
]
Revision = Annotated[str | None, Option(metavar="R", help="A branch, tag or commit.")]
Precision = Annotated[str, Option(metavar="fp32", help="The type of the weights.")]
Provider = Annotated[str, Option(metavar="cpu|cuda", help="Where the result will run.")]
Logits = Annotated[
    str,
    Option(metavar="all|last", help="For text generation: every token's logits, or the last's."),
]
Passes = Annotated[
    list[str] | None,
    Option(metavar="A,B", help="Run only these passes, such as attention-fusion,expand-removal."),
]
SkipPasses = Annotated[list[str] | None, Option(metavar="A,B", help="Run every pass but these.")]
Workloads = Annotated[
    list[str] | None,
    Option(
        "--workload",
        metavar="JSON",
        help='A shape to benchmark, such as \'{"name": "pair", "lengths": [128, 20]}\'. '
        "May be repeated.",
    ),
]
MinSpeedup = Annotated[
    float | None, Option(metavar="X", help="Gate: the least speed-up over the plain export.")
]
MaxLatency = Annotated[
    float | None, Option(metavar="MS", help="Gate: the highest median latency, in milliseconds.")
]
MaxSize = Annotated[int | None, Option(metavar="N", help="Gate: the artifact's largest size.")]
MinFusedShare = Annotated[
    float | None, Option(metavar="0..1", help="Gate: the least share of attention blocks fused.")
]
MaxRegression = Annotated[
    float | None,
    Option(metavar="X", help="Gate: the most slowdown since the last good commit; 0.05 is 5%."),
]
GateWorkload = Annotated[
    str | None, Option(metavar="NAME", help="The workload that speed gates judge. Default: all.")
]
Markdown = Annotated[
    Path | None,
    Option(metavar="FILE", readable=False, help="Also write the result there as Markdown."),
]
Json = Annotated[bool, Option("--json", help="Print the report, alone, on standard output.")]
Verbose = Annotated[bool, Option("--verbose", help="Also show what the libraries print.")]


def pass_selection(only: list[str] | None, skip: list[str] | None) -> dict[str, Any]:
    return {"only": _names(only), "skip": _names(skip)}


def gates(**limits: float | str | None) -> dict[str, Any] | None:
    return {name: value for name, value in limits.items() if value is not None} or None


def workloads(texts: list[str] | None) -> list[Any] | None:
    if not texts:
        return None
    found: list[Any] = []
    for text in texts:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            raise BadParameter(
                f'{text[:80]!r} is not JSON. Write it as \'{{"name": "one", "lengths": [128]}}\'.',
                param_hint="--workload",
            ) from None
        found += value if isinstance(value, list) else [value]
    return found


def _names(texts: list[str] | None) -> list[str] | None:
    if not texts:
        return None
    return [name.strip() for name in ",".join(texts).split(",") if name.strip()]
