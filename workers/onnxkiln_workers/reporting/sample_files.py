"""How a file of samples was read: from which column, and without which rows."""

from collections.abc import Sequence

from onnxkiln_workers.contract.samples import SampleFile
from onnxkiln_workers.reporting.captions import plural

_REASONS = {
    "no_text": "without text",
    "above_header": "above the header",
    "repeated_header": "that repeated the header",
    "markdown": "of Markdown, such as a code fence",
}


def how_read(file: SampleFile | None) -> str:
    """Empty where there was no file of texts, or each of its lines became a sample."""
    if file is None:
        return ""
    counts = file.left_out.model_dump()
    reasons = [f"{counts[name]:,} {words}" for name, words in _REASONS.items() if counts[name]]
    if not (file.columns or reasons):
        return ""
    total = sum(counts.values())
    left_out = (
        f"{plural(total, 'row')} {'was' if total == 1 else 'were'} left out: {', '.join(reasons)}."
        if reasons
        else "No row was left out."
    )
    return f"{_origin(file.columns)} {left_out}" if file.columns else left_out


def _origin(columns: Sequence[str]) -> str:
    noun = "columns" if len(columns) > 1 else "column"
    if all(map(str.isdecimal, columns)):
        return f"The texts were read from {noun} {' and '.join(columns)}, with no row as a header."
    return f"The texts were read from the {noun} {' and '.join(map(repr, columns))}."
