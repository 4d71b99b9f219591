"""Markdown in which a model's or a request's words stay words."""

import re
from collections.abc import Iterable, Sequence


def plain(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|#~$!]|(?<=\w):(?=//)", r"\\\g<0>", line)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Its lines, after an empty one."""
    first, *rest = (f"| {' | '.join(map(plain, cells))} |" for cells in (header, *rows))
    return ["", first, "|---" * len(header) + "|", *rest]
