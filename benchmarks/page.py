"""Turn results into tables, and write the complete ones into docs/speed.md with their charts."""

import re
from pathlib import Path

from benchmarks.chart import Bar, chart
from benchmarks.contenders import OURS, PEERS, PLAIN
from benchmarks.table import (
    CPU,
    JOB_MEMORY_TARGET,
    JOB_MODELS,
    JOB_TIME_TARGET,
    MODELS,
    Row,
    rows_for,
)

DOCS = Path(__file__).parents[1] / "docs"
FORMATS = {"labels": ".1%", "top token": ".1%", "cosine": ".4f", "KL": ".3f"}


def publish(results: dict, provider: str, docs: Path = DOCS) -> None:
    """Print what was measured. The page has the CPU's figures, and only whole tables of them."""
    everything, sections = rows_for(provider), {}
    for precision in dict.fromkeys(row.precision for row in everything):
        wanted = [row for row in everything if row.precision == precision]
        if not (
            rows := {r: results["rows"][r.title] for r in wanted if r.title in results["rows"]}
        ):
            continue
        table = (_full_precision if precision == "fp32" else _lower_precision)(rows, provider)
        machines = " ".join(dict.fromkeys(results["machine"][row.title] for row in rows))
        print(f"\n{table}\n\n{machines}")
        if provider == CPU and len(rows) == len(wanted):
            image = f"images/speed-{precision}.svg"
            (docs / image).write_text(chart({r.title: _bars(r, rows[r]) for r in rows}))
            picture = f"![Speed-up in {precision} over the plain fp32 export]({image})"
            sections[precision] = f"{picture}\n\n{table}\n\n{machines}"
    has_all = results["size"].keys() == MODELS.keys() and len(results["cost"]) == len(JOB_MODELS)
    if provider == CPU and has_all:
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


def _target(target: float, value: float | None, words: str = "") -> str:
    is_met = value is not None and round(value, 2) >= target
    return f"{target:.2f}{words}{'' if is_met else ', missed'}"


def _figures(cell: dict | str) -> dict:
    return cell if isinstance(cell, dict) else {}


def _accuracy(figures: dict) -> str:
    return ", ".join(f"{name} {value:{FORMATS[name]}}" for name, value in figures.items())


def _full_precision(rows: dict[Row, dict], provider: str) -> str:
    peers = [peer.name for peer in PEERS if any(peer.name in found for found in rows.values())]
    lines = [
        [
            row.title,
            f"{found[PLAIN.name]:.1f}",
            _target(row.target, _figures(found[OURS.name]).get("value")) if provider == CPU else "",
            _speed(found[OURS.name], is_ours=True),
            *(_speed(found.get(peer, "")) for peer in peers),
        ]
        for row, found in rows.items()
    ]
    return _table(["Workload", "Plain, ms", "Target", OURS.name, *peers], lines)


def _lower_precision(rows: dict[Row, dict], provider: str) -> str:
    lines = []
    for row, found in rows.items():
        for contender in (each for each in (OURS, *PEERS) if each.name in found):
            cell, is_ours = found[contender.name], contender is OURS
            figures = _figures(cell)
            stock = f"; {figures['over stock']:.2f} of stock" if "over stock" in figures else ""
            lines.append(
                [
                    f"{row.title}; plain {found[PLAIN.name]:.1f} ms" if is_ours else "",
                    contender.name,
                    _speed(cell, is_ours) + stock,
                    _accuracy(figures.get("accuracy", {})),
                    _targets(row, figures) if is_ours and provider == CPU else "",
                ]
            )
    return _table(["Workload", "Made by", "Speed-up", "Accuracy", "Targets"], lines)


def _targets(row: Row, ours: dict) -> str:
    parts = [_target(row.target, ours.get("value"))]
    if row.over_stock:
        parts.append(_target(row.over_stock, ours.get("over stock"), " of stock"))
    for name, bound in row.bounds:
        value = ours.get("accuracy", {}).get(name, float("nan"))
        is_met = value <= bound if name == "KL" else value >= bound
        parts.append(_accuracy({name: bound}) + ("" if is_met else ", missed"))
    return "; ".join(parts)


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
    """Ours and, in fp32, the fastest peer. At a lower precision, speed alone ranks nobody."""
    bars = [
        Bar(
            figures["value"],
            ": ".join(filter(None, [each.name, _accuracy(figures.get("accuracy", {}))])),
            each is OURS,
        )
        for each in (OURS, *PEERS)
        if (figures := _figures(found.get(each.name, "")))
    ]
    peers = sorted((bar for bar in bars if not bar.is_ours), key=lambda bar: -bar.value)
    return [bar for bar in bars if bar.is_ours] + (peers[:1] if row.precision == "fp32" else peers)
