"""Write the measured tables into docs/speed.md, and their chart beside it."""

import re
from html import escape
from pathlib import Path

from benchmarks.contenders import OURS, PEERS, PLAIN
from benchmarks.table import JOB_MEMORY_TARGET, JOB_MODELS, JOB_TIME_TARGET, MODELS, ROWS

DOCS = Path(__file__).parents[1] / "docs"
LEFT, UNIT, LINE = 250, 170, 34  # pixels: the labels, a speed-up of 1, a row


def write(results: dict) -> None:
    page = DOCS / "speed.md"
    text = page.read_text()
    for name, body in {"speed": _speed(results), "cost": _cost(results)}.items():
        between = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        text = re.sub(between, lambda _, body=body: body + "\n", text, count=1, flags=re.DOTALL)
    page.write_text(text)
    (DOCS / "images" / "speed.svg").write_text(_chart(results["rows"]))


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines]
    )


def _speed(results: dict) -> str:
    lines = []
    for row in ROWS:
        found = results["rows"][row.title]
        ours = found[OURS.name]
        interval = f" ({ours['low']:.2f} to {ours['high']:.2f})"
        missed = "" if round(ours["value"], 2) >= row.target else ", missed"
        cells = [found.get(peer.name, "") for peer in PEERS]
        lines.append(
            [
                row.title,
                f"{found[PLAIN.name]:.1f}",
                f"{row.target:.2f}{missed}",
                f"**{ours['value']:.2f}**{interval}",
                *(cell if isinstance(cell, str) else f"{cell['value']:.2f}" for cell in cells),
            ]
        )
    header = ["Workload", "Plain, ms", "Target", OURS.name, *(peer.name for peer in PEERS)]
    return f"{_table(header, lines)}\n\n{results['machine']}"


def _cost(results: dict) -> str:
    def against(ratio: float, target: float) -> str:
        return f"{ratio:.2f}" + ("" if round(ratio, 2) <= target else f", over {target}")

    lines = []
    for name, model in MODELS.items():
        cost = results["cost"][name]
        plain, ours = cost[PLAIN.name], cost[OURS.name]
        job = [
            f"{plain['seconds']:.0f} s, {plain['bytes'] / 1e9:.1f} GB",
            against(ours["seconds"] / plain["seconds"], JOB_TIME_TARGET),
            against(ours["bytes"] / plain["bytes"], JOB_MEMORY_TARGET),
        ]
        size = against(cost["size"], model.size_target)
        lines.append([name, size, *(job if model in JOB_MODELS else [""] * len(job))])
    return _table(["Model", "Size", "Optimum's export", "Time", "Peak memory"], lines)


def _chart(rows: dict) -> str:
    """Ours beside the fastest peer that was right."""
    height = LINE * len(ROWS) + 30
    parts = []
    for index, row in enumerate(ROWS):
        found, top = rows[row.title], 10 + index * LINE
        rivals = [(r["value"], p.name) for p in PEERS if isinstance(r := found.get(p.name), dict)]
        parts.append(
            f'<text x="{LEFT - 8}" y="{top + 17}" text-anchor="end">{escape(row.title)}</text>'
        )
        bars = [(found[OURS.name]["value"], OURS.name, "#d9622b"), (*max(rivals), "#b5b5ad")]
        for offset, (value, name, colour) in zip((0, 14), bars, strict=True):
            y, width = top + offset, round(value * UNIT)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="12" fill="{colour}"/>')
            x = LEFT + max(width, UNIT) + 6
            parts.append(f'<text x="{x}" y="{y + 10}" font-size="11">{value:.2f}x {name}</text>')
    parts.append(f'<path d="M{LEFT + UNIT} 4V{height - 20}" stroke="#444" stroke-dasharray="3"/>')
    parts.append(
        f'<text x="{LEFT + UNIT}" y="{height - 6}" text-anchor="middle">plain export</text>'
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 {height}" font-size="13" '
        'font-family="sans-serif"><rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
