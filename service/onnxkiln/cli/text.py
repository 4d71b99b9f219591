"""Figures and foreign text, as they are shown on a terminal."""


def printable(text: str) -> str:
    """A model's files and a library's errors may hold control characters; show them as spaces."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"
