"""The words that a word error rate counts."""

import unicodedata

import regex

_MARKERS = regex.compile(r"\[[^\[\]]*\]|<[^<>]*>")  # [noise], <unk>
_APOSTROPHES = regex.compile("['`\u2019\u02bc]")
# These scripts have no spaces, so each character counts. Marks stay: they are Hindi's vowels.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.V1)


def words_of(text: str) -> list[str]:
    """Without letter case, punctuation and markers. Numbers stay as they are written."""
    text = _MARKERS.sub(" ", unicodedata.normalize("NFKC", text).casefold())
    return _WORD.findall(_APOSTROPHES.sub("", text))
