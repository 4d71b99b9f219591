"""What a run prints: every contender's figures, and ours against its targets."""

import math
from collections.abc import Iterator

from benchmarks.contenders import EARLIER, EVERYONE, OURS, OWN, PLAIN, PLAIN_IN_LOADER
from benchmarks.table import (
    AHEAD,
    CPU,
    JOB_MEMORY_TARGET,
    JOB_TIME_TARGET,
    LEVEL,
    Model,
    Rival,
    Row,
)

FORMATS = {"labels": ".1%", "top token": ".1%", "cosine": ".4f", "KL": ".3f"}


def listing(rows: dict[Row, dict], provider: str) -> str:
    """A line for each contender, with its accuracy."""
    lines = []
    for row, found in rows.items():
        title, plain = f"{row.title}; plain {found[PLAIN.name]:.1f} ms", found[PLAIN.name]
        for each in (each for each in (*EVERYONE, EARLIER) if each.name in found):
            if each is PLAIN:
                continue
            figures, is_ours = figures_of(found[each.name]), each in OWN
            speed = speed_of(found[each.name], is_ours)
            if figures and row.new_tokens > 1:
                speed += f"; {1000 * row.new_tokens * figures['value'] / plain:.0f} tokens/s"
            for other, words in ((PLAIN_IN_LOADER, "from the graph"), (EARLIER, "of earlier")):
                if each is OURS and (ratio := _over(figures, found.get(other.name, ""))):
                    speed += f"; {ratio:.2f} {words}"
            targets = _targets(row, figures, found) if is_ours and provider == CPU else ""
            lines.append(
                [title, each.name, speed, accuracy_of(figures.get("accuracy", {})), targets]
            )
            title = ""
    return markdown_table(["Workload", "Made by", "Speed-up", "Accuracy", "Targets"], lines)


def size_line(model: Model, size: float) -> str:
    return f"{model.name}: size {_at_most(size, model.size_target)}"


def cost_line(model: Model, spent: dict) -> str:
    time, memory = (
        spent[OURS.name][name] / spent[PLAIN.name][name] for name in ("seconds", "bytes")
    )
    return (
        f"{model.name}: time {_at_most(time, JOB_TIME_TARGET)}; "
        f"peak memory {_at_most(memory, JOB_MEMORY_TARGET)}"
    )


def _at_most(ratio: float, target: float) -> str:
    return _marked(f"{ratio:.2f} of at most {target}", round(ratio, 2) <= target)


def markdown_table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines]
    )


def speed_of(cell: dict | str, is_ours: bool = False) -> str:
    if isinstance(cell, str):
        return cell
    value = f"{cell['value']:.2f}"
    return f"**{value}** ({cell['low']:.2f} to {cell['high']:.2f})" if is_ours else value


def figures_of(cell: dict | str) -> dict:
    return cell if isinstance(cell, dict) else {}


def accuracy_of(figures: dict) -> str:
    return ", ".join(f"{name} {value:{FORMATS[name]}}" for name, value in figures.items())


def _marked(words: str, is_met: bool) -> str:
    return words if is_met else f"{words}, missed"


def _target(row: Row, ours: dict) -> str:
    return _marked(f"{row.target:.2f}", round(ours.get("value", 0), 2) >= row.target)


def _over(ours: dict, other: dict | str) -> float:
    """Both are ratios to one median. It is 0 where either has no figure."""
    return ours.get("value", 0) / figures_of(other).get("value", math.inf)


def _metric(cell: dict | str, name: str) -> float:
    return figures_of(cell).get("accuracy", {}).get(name, math.nan)


def _targets(row: Row, ours: dict, found: dict) -> str:
    parts = [_target(row, ours)] if row.target else []
    for rival in (rival for rival in row.rivals if rival.name in found):
        parts += _against(rival, ours, found[rival.name])
    for name, bound in row.bounds:
        value = _metric(ours, name)
        is_met = value <= bound if name == "KL" else value >= bound
        parts.append(_marked(accuracy_of({name: bound}), is_met))
    return "; ".join(parts)


def _against(rival: Rival, ours: dict, theirs: dict | str) -> Iterator[str]:
    if rival.speed:
        ratio = round(_over(ours, theirs), 2)
        words = {AHEAD: "ahead of", LEVEL: "level with"}.get(rival.speed, f"{rival.speed:.2f} of")
        yield _marked(f"{words} {rival.name} ({ratio:.2f})", ratio >= rival.speed)
    if rival.lower_kl:
        yield _marked("a lower KL than it", _metric(ours, "KL") < _metric(theirs, "KL"))
