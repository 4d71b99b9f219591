"""Which jobs one word of a search finds."""

import sqlalchemy as sa

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.model_id import parse_model_id
from onnxkiln_workers.jobs.db.tables import jobs


def _fields(column: sa.ColumnElement[object], *names: str) -> list[sa.ColumnElement[str]]:
    return [column[name].as_string() for name in names]


_REVISION, _SUBFOLDER = _fields(jobs.c.request, "revision", "subfolder")
# A job that has not succeeded has no summary, but its source starts with its commit.
_COMMITS = (jobs.c.source, *_fields(jobs.c.summary, "commit"), *_fields(jobs.c.trigger, "commit"))
# Not the error: PostgreSQL reads no field of a JSON value with a NUL, which a message may hold.
_NAMES = (
    *(jobs.c.model_id, _REVISION, _SUBFOLDER),
    *_fields(jobs.c.request, "onnx_file", "task"),
    *_fields(jobs.c.summary, "task"),
)
# These match only as a whole, or "onnx" would find every job by its default target.
_CHOICES = (
    jobs.c.status,
    *_fields(jobs.c.request, "precision", "provider", "target"),
    *_fields(jobs.c.summary, "precision"),
    *_fields(jobs.c.trigger, "sender"),
)


def matches(word: str) -> sa.ColumnElement[bool]:
    return sa.or_(
        *(name.icontains(word, autoescape=True) for name in _NAMES),
        *(one.istartswith(word, autoescape=True) for one in (jobs.c.id, *_COMMITS)),
        *(choice == word.lower() for choice in _CHOICES),
        _matches_url(word),
    )


def _matches_url(word: str) -> sa.ColumnElement[bool]:
    """A request keeps the model, the revision and the subfolder of its URL, and not the URL."""
    try:
        named = parse_model_id(word)
    except KilnError:
        return sa.false()
    if named.model_id == word or not (named.subfolder or "").isprintable():
        return sa.false()
    found = sa.func.lower(jobs.c.model_id) == named.model_id.lower()
    if named.revision:
        revisions = (sa.func.coalesce(_REVISION, "main"), *_COMMITS)
        found &= sa.or_(*(revision == named.revision for revision in revisions))
    if named.subfolder:
        found &= named.subfolder == _SUBFOLDER
    return found
