"""How a file of samples was read: from which column, and without which rows."""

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
    names = " and ".join(map(repr, file.columns))
    origin = f"The texts were read from the column{'s' * (len(file.columns) > 1)} {names}. "
    total = sum(counts.values())
    left_out = (
        f"{plural(total, 'row')} {'was' if total == 1 else 'were'} left out: {', '.join(reasons)}."
        if reasons
        else "No row was left out."
    )
    return origin + left_out if file.columns else left_out
