"""What holds for texts wherever they come from: trimmed, of one kind, and within the limits."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from onnxkiln_workers.contract.samples import SampleLimits
from onnxkiln_workers.samples.refusals import check_count, invalid
from onnxkiln_workers.samples.value import Samples

# Where it stands, such as "Line 3 of 'a.csv'", and its one or two texts.
Row = tuple[str, Sequence[str]]

# Joined files have a byte-order mark inside, and DOS ends a file with Ctrl-Z.
_INVISIBLE = " \t\n\ufeff\u200b\xa0\x1a"
_UNUSABLE = re.compile("[\0\ud800-\udfff]")  # Tokenizers raise on these, or stop at them.


def from_request(
    samples: Iterable[str | Sequence[str]], limits: SampleLimits | None = None
) -> Samples:
    rows = (
        (f"Sample {number}", [sample] if isinstance(sample, str) else sample)
        for number, sample in enumerate(samples, 1)
    )
    return collect(rows, "The list of samples", limits or SampleLimits())


def collect(rows: Iterable[Row], source: str, limits: SampleLimits) -> Samples:
    """Empty rows are left out."""
    found: list[tuple[str, ...]] = []
    for place, row in rows:
        texts = tuple(map(trimmed, row))
        if not any(texts):
            continue
        if len(texts) > 2:
            raise invalid(f"{place} has {len(texts)} texts. A sample is one text, or a pair.")
        if found and len(texts) != len(found[0]):
            kind = "a pair among single texts" if len(texts) == 2 else "a single text among pairs"
            raise invalid(f"{place} is {kind}. Give only texts, or only pairs.")
        if not all(texts):
            raise invalid(f"{place} has only half of a pair. Complete it or remove it.")
        for text in texts:
            _check(place, text, limits)
        found.append(texts)
        check_count(len(found), limits)
    if not found:
        raise invalid(f"{source} holds no text. Give at least one sample.")
    return Samples("pairs" if len(found[0]) == 2 else "text", tuple(found))


def lines_of(text: str) -> Iterator[str]:
    """Unlike `splitlines`, it copies little, and breaks at no form feed or U+2028."""
    return (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))


def trimmed(text: str) -> str:
    return text.strip(_INVISIBLE).strip()


def key_of(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def tidy_name(name: str) -> str:
    """A file's path, the same on every system."""
    return unicodedata.normalize("NFC", name.replace("\\", "/"))


def _check(place: str, text: str, limits: SampleLimits) -> None:
    if len(text) > limits.characters:
        raise invalid(
            f"{place} has {len(text):,} characters, and ONNXKILN_MAX_SAMPLE_CHARACTERS allows "
            f"{limits.characters:,}. Shorten it or split it."
        )
    if _UNUSABLE.search(text):
        raise invalid(f"{place} holds a NUL or half a surrogate pair, which is no text. Remove it.")
