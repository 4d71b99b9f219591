"""The page of architectures."""

import re
from collections import Counter

from benchmarks.coverage.sweep import Result
from onnxkiln_workers.exporters.checkpoint.transformers5.environment import TRANSFORMERS

_HEAD = """\
# Architectures

What became of each model type of transformers {release}. `make coverage` writes this page. It
shrinks each usual config by one rule, saves a random model for the main task of its type, and runs
the job in fp32 without the benchmark. A type counts only if it passes parity. These are tiny random
models: [Tracing](tracing.md#on-real-weights) says which were tried on real weights. A failure may
come from the shrunk config alone.

| Of {total} types | |
|---|---|
| With parity | {passed}: {optimum} through Optimum, {traced} [traced](tracing.md) |
| Their attention blocks fused | {fused:,} of {blocks:,} ({share:.1%}) |
| The job failed or was refused | {failed} |
| The rule made no model, so nothing is known | {unmade} |
| No Auto class for a task that is served; mostly parts of other models | {parts} |
"""
_LONGEST = 170


def page(results: list[Result]) -> str:
    results = sorted(results, key=lambda result: result["type"])
    passed = [result for result in results if "route" in result]
    failed, unmade = ([r for r in results if r.get("stage") == s] for s in ("job", "shrink"))
    parts = [f"`{result['type']}`" for result in results if result.get("stage") == "class"]
    fused, blocks = (sum(result[name] for result in passed) for name in ("fused", "blocks"))
    routes = Counter(result["route"] for result in passed)
    head = _HEAD.format(
        release=TRANSFORMERS,
        total=len(results),
        passed=len(passed),
        optimum=routes["optimum"],
        traced=routes["traced"],
        fused=fused,
        blocks=blocks,
        share=fused / max(1, blocks),
        failed=len(failed),
        unmade=len(unmade),
        parts=len(parts),
    )
    rows = [
        (
            r["type"],
            r["task"],
            r["route"],
            f"{r['fused']} of {r['blocks']}",
            *(r["unfused"] or [""])[:1],
        )
        for r in passed
    ]
    return "\n".join(
        [
            head,
            _table("With parity", ("Type", "Task", "Route", "Blocks fused", "Why not all"), rows),
            _table("Failed or refused", ("Type", "Reason"), _reasons(failed)),
            _table("Not shrunk", ("Type", "Reason"), _reasons(unmade)),
            f"## Without a class\n\n{', '.join(parts)}\n",
        ]
    )


def _reasons(results: list[Result]) -> list[tuple[str, ...]]:
    return [(result["type"], _cause(result["reason"])) for result in results]


def _cause(message: str) -> str:
    """Without the words that every such message has."""
    if found := re.search(r"In the case .*?(?= The report lists|$)", message):
        return f"No parity. {found[0]}"
    found = re.search(r"could not (?:be traced|export).*? \((.*)\)\. ", message)
    return found[1] if found else message


def _table(title: str, heads: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [f"## {title}\n", f"| {' | '.join(heads)} |", f"|{'---|' * len(heads)}"]
    lines += [f"| `{name}` | {' | '.join(map(_cell, rest))} |" for name, *rest in rows]
    return "\n".join(lines) + "\n"


def _cell(text: str) -> str:
    text = re.sub(
        r"(?:/[\w.+-]+){2,}/|tmp\w+/|https?://\S+", "", " ".join(text.split())
    )  # No paths.
    text = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
    return re.sub(r"[|<\[*]", r"\\\g<0>", text)
