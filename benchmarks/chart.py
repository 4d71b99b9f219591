"""Speed-ups as a bar chart, in SVG."""

from dataclasses import dataclass
from html import escape

# In pixels: the labels, the longest bar, the whole, a bar with its gap, the gap between rows.
LEFT, LONGEST, WIDTH, BAR, GAP = 250, 360, 940, 14, 8
OURS, PEER = "#d9622b", "#b5b5ad"


@dataclass(frozen=True)
class Bar:
    value: float
    words: str
    is_ours: bool


def chart(rows: dict[str, list[Bar]]) -> str:
    unit = round(LONGEST / max([1, *(bar.value for bars in rows.values() for bar in bars)]))
    parts, y = [], 10
    for title, bars in rows.items():
        middle = y + BAR * len(bars) // 2 + 3
        parts.append(f'<text x="{LEFT - 8}" y="{middle}" text-anchor="end">{escape(title)}</text>')
        for bar in bars:
            width, colour = round(bar.value * unit), OURS if bar.is_ours else PEER
            x, label = LEFT + max(width, unit) + 6, escape(f"{bar.value:.2f}x {bar.words}")
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="12" fill="{colour}"/>')
            parts.append(f'<text x="{x}" y="{y + 10}" font-size="11">{label}</text>')
            y += BAR
        y += GAP
    parts.append(f'<path d="M{LEFT + unit} 4V{y}" stroke="#444" stroke-dasharray="3"/>')
    parts.append(f'<text x="{LEFT + unit}" y="{y + 14}" text-anchor="middle">plain export</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 20}" font-size="13" '
        'font-family="sans-serif"><rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
