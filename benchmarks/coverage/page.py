"""The page of architectures."""

import csv
import re
from collections import Counter
from pathlib import Path

from benchmarks.coverage.sweep import Result
from onnxkiln_workers.exporters.checkpoint.transformers5.environment import TRANSFORMERS

_PAGE = """\
# Architectures

[architectures.csv](architectures.csv) says what became of each model type of transformers
{release}. `make coverage` writes it: for each type, it runs an fp32 job on a tiny random model, so
a failure may come from the shrunk config alone. [Tracing](tracing.md) says which were tried on real
weights.

| Of {total} types | Count |
|---|---|
| With parity | {passed}: {optimum} through Optimum, {traced} traced |
| Their attention blocks fused | {fused:,} of {blocks:,} ({share:.1%}) |
| The job failed or was refused | {failed} |
| No tiny model could be made | {unmade} |
| Without a class for a served task; mostly parts of other models | {parts} |

[fusion.csv](fusion.csv) lists the architectures that CI tests with every kind of mask, and what
each is fused into. Others work too, as the passes know no architecture by name.
"""
_LONGEST = 170
_COLUMNS = ("type", "outcome", "task", "route", "blocks fused", "reason")
# By the stage at which a type ended.
_OUTCOMES = {"job": "failed or refused", "shrink": "not shrunk", "class": "no class"}


def write_page(path: Path, results: list[Result]) -> None:
    """The summary, and beside it a CSV file with a row for each type."""
    passed = [result for result in results if "route" in result]
    fused, blocks = (sum(result[name] for result in passed) for name in ("fused", "blocks"))
    routes = Counter(result["route"] for result in passed)
    stages = Counter(result.get("stage") for result in results)
    summary = _PAGE.format(
        release=TRANSFORMERS,
        total=len(results),
        passed=len(passed),
        optimum=routes["optimum"],
        traced=routes["traced"],
        fused=fused,
        blocks=blocks,
        share=fused / max(1, blocks),
        failed=stages["job"],
        unmade=stages["shrink"],
        parts=stages["class"],
    )
    path.write_text(summary, encoding="utf-8")
    with path.with_suffix(".csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([_COLUMNS, *sorted(map(_row, results))])


def _row(result: Result) -> tuple[str, ...]:
    if "route" not in result:
        reason = "" if result["stage"] == "class" else _cell(_cause(result["reason"]))
        return result["type"], _OUTCOMES[result["stage"]], "", "", "", reason
    fused, reason = f"{result['fused']} of {result['blocks']}", (result["unfused"] or [""])[0]
    return result["type"], "parity", result["task"], result["route"], fused, _cell(reason)


def _cause(message: str) -> str:
    """Without the words that every such message has."""
    if found := re.search(r"In the case .*?(?= The report lists|$)", message):
        return f"No parity. {found[0]}"
    found = re.search(r"could not (?:be traced|export).*? \((.*)\)\. ", message)
    return found[1] if found else message


def _cell(text: str) -> str:
    """On one line, and without paths."""
    text = re.sub(r"(?:/[\w.+-]+){2,}/|tmp\w+/|https?://\S+", "", " ".join(text.split()))
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
