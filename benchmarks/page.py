"""Turn results into tables, and write the complete ones into docs/speed.md with their charts."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.chart import Bar, chart
from benchmarks.contenders import EARLIER, EVERYONE, OURS, OWN, PEERS, PLAIN, PLAIN_IN_LOADER
from benchmarks.results import key_of
from benchmarks.table import (
    AHEAD,
    CPU,
    JOB_MEMORY_TARGET,
    JOB_MODELS,
    JOB_TIME_TARGET,
    LEVEL,
    MODELS,
    Rival,
    Row,
    rows_for,
)

DOCS = Path(__file__).parents[1] / "docs"
FORMATS = {"labels": ".1%", "top token": ".1%", "cosine": ".4f", "KL": ".3f"}


def publish(results: dict, docs: Path = DOCS) -> None:
    """The page has the CPU's figures, and only whole tables of them."""
    everything, sections = rows_for(CPU), {}
    for name in dict.fromkeys(row.table for row in everything):
        rows = {row: results["rows"].get(key_of(row)) for row in everything if row.table == name}
        if None in rows.values():
            continue
        table = _grid(rows) if name == "fp32" else listing(rows, CPU)
        machines = " ".join(dict.fromkeys(results["machine"][key_of(row)] for row in rows))
        image = f"images/speed-{name}.svg"
        (docs / image).write_text(chart({row.title: _bars(row, rows[row]) for row in rows}))
        sections[name] = f"![Speed-up over the plain fp32 export]({image})\n\n{table}\n\n{machines}"
    if results["size"].keys() == MODELS.keys() and len(results["cost"]) == len(JOB_MODELS):
        sections["cost"] = _cost(results)
    text = (docs / "speed.md").read_text()
    for name, body in sections.items():
        between = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        text = re.sub(between, lambda _, body=body: body + "\n", text, count=1, flags=re.DOTALL)
    if sections:
        (docs / "speed.md").write_text(text)
        print(f"\nRewrote in docs/speed.md: {', '.join(sections)}.")


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines]
    )


def _speed(cell: dict | str, is_ours: bool = False) -> str:
    if isinstance(cell, str):
        return cell
    value = f"{cell['value']:.2f}"
    return f"**{value}** ({cell['low']:.2f} to {cell['high']:.2f})" if is_ours else value


def _marked(words: str, is_met: bool) -> str:
    return words if is_met else f"{words}, missed"


def _target(row: Row, ours: dict) -> str:
    return _marked(f"{row.target:.2f}", round(ours.get("value", 0), 2) >= row.target)


def _figures(cell: dict | str) -> dict:
    return cell if isinstance(cell, dict) else {}


def _accuracy(figures: dict) -> str:
    return ", ".join(f"{name} {value:{FORMATS[name]}}" for name, value in figures.items())


def _grid(rows: dict[Row, dict]) -> str:
    """A line for each row, and a column for each peer."""
    peers = [peer.name for peer in PEERS if any(peer.name in found for found in rows.values())]
    lines = [
        [
            row.title,
            f"{found[PLAIN.name]:.1f}",
            _target(row, _figures(found[OURS.name])),
            _speed(found[OURS.name], is_ours=True),
            *(_speed(found.get(peer, "")) for peer in peers),
        ]
        for row, found in rows.items()
    ]
    return _table(["Workload", "Plain, ms", "Target", OURS.name, *peers], lines)


def listing(rows: dict[Row, dict], provider: str) -> str:
    """A line for each contender, with its accuracy."""
    lines = []
    for row, found in rows.items():
        title, plain = f"{row.title}; plain {found[PLAIN.name]:.1f} ms", found[PLAIN.name]
        for each in (each for each in (*EVERYONE, EARLIER) if each.name in found):
            if each is PLAIN:
                continue
            figures, is_ours = _figures(found[each.name]), each in OWN
            speed = _speed(found[each.name], is_ours)
            if figures and row.new_tokens > 1:
                speed += f"; {1000 * row.new_tokens * figures['value'] / plain:.0f} tokens/s"
            for other, words in ((PLAIN_IN_LOADER, "from the graph"), (EARLIER, "of earlier")):
                if each is OURS and (ratio := _over(figures, found.get(other.name, ""))):
                    speed += f"; {ratio:.2f} {words}"
            targets = _targets(row, figures, found) if is_ours and provider == CPU else ""
            lines.append([title, each.name, speed, _accuracy(figures.get("accuracy", {})), targets])
            title = ""
    return _table(["Workload", "Made by", "Speed-up", "Accuracy", "Targets"], lines)


def _over(ours: dict, other: dict | str) -> float:
    """Both are ratios to one median. It is 0 where either has no figure."""
    return ours.get("value", 0) / _figures(other).get("value", math.inf)


def _metric(cell: dict | str, name: str) -> float:
    return _figures(cell).get("accuracy", {}).get(name, math.nan)


def _targets(row: Row, ours: dict, found: dict) -> str:
    parts = [_target(row, ours)] if row.target else []
    for rival in (rival for rival in row.rivals if rival.name in found):
        parts += _against(rival, ours, found[rival.name])
    for name, bound in row.bounds:
        value = _metric(ours, name)
        is_met = value <= bound if name == "KL" else value >= bound
        parts.append(_marked(_accuracy({name: bound}), is_met))
    return "; ".join(parts)


def _against(rival: Rival, ours: dict, theirs: dict | str) -> Iterator[str]:
    if rival.speed:
        ratio = round(_over(ours, theirs), 2)
        words = {AHEAD: "ahead of", LEVEL: "level with"}.get(rival.speed, f"{rival.speed:.2f} of")
        yield _marked(f"{words} {rival.name} ({ratio:.2f})", ratio >= rival.speed)
    if rival.lower_kl:
        yield _marked("a lower KL than it", _metric(ours, "KL") < _metric(theirs, "KL"))


def _cost(results: dict) -> str:
    def against(ratio: float, target: float) -> str:
        return f"{ratio:.2f}" + ("" if round(ratio, 2) <= target else f", over {target}")

    lines = []
    for name, model in MODELS.items():
        job = [""] * 3
        if model in JOB_MODELS:
            plain, ours = (results["cost"][name][each.name] for each in (PLAIN, OURS))
            job = [
                f"{plain['seconds']:.0f} s, {plain['bytes'] / 1e9:.1f} GB",
                against(ours["seconds"] / plain["seconds"], JOB_TIME_TARGET),
                against(ours["bytes"] / plain["bytes"], JOB_MEMORY_TARGET),
            ]
        lines.append([name, against(results["size"][name], model.size_target), *job])
    return _table(["Model", "Size", "Optimum's export", "Time", "Peak memory"], lines)


def _bars(row: Row, found: dict) -> list[Bar]:
    """Everyone, as speed without accuracy ranks nobody; in the fp32 table, the fastest peer."""
    bars = [
        Bar(
            figures["value"],
            ": ".join(filter(None, [each.name, _accuracy(figures.get("accuracy", {}))])),
            each in OWN,
        )
        for each in (*OWN, PLAIN_IN_LOADER, *PEERS)
        if (figures := _figures(found.get(each.name, "")))
    ]
    peers = sorted((bar for bar in bars if not bar.is_ours), key=lambda bar: -bar.value)
    return [bar for bar in bars if bar.is_ours] + (peers[:1] if row.table == "fp32" else peers)
