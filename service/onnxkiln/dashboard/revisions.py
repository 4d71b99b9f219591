"""A model's jobs as series of revisions: which belong together, and which follows which."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.jobs.db.history import Entry


@dataclass(frozen=True)
class Series:
    """The jobs with one set of options, whose figures can be set against each other."""

    task: str | None
    entries: list[Entry]  # The oldest first.
    points: list[Entry]  # One for each revision, the oldest first.

    @property
    def newest(self) -> Entry:
        return (self.points or self.entries)[-1]

    def previous(self, entry: Entry) -> Entry | None:
        """The nearest earlier revision that has a result, and not this job's own by reuse."""
        revisions = [point.revision for point in self.points]
        if entry.revision not in revisions:
            return None
        earlier = reversed(self.points[: revisions.index(entry.revision)])
        return next((one for one in earlier if one.job.summary and _run(one) != _run(entry)), None)


def was_found(entries: Sequence[Entry]) -> bool:
    """Not so for a mistyped id, which the Hub may answer as it does a private model."""
    return not all(
        entry.found_nothing or (entry.job.error and entry.job.error.code == ErrorCode.MODEL_PRIVATE)
        for entry in entries
    )


def series_of(entries: Sequence[Entry]) -> list[Series]:
    """From one model's jobs, the oldest first. The series with the newest revision comes first.

    Revisions are in the order in which they were first run, with whatever options.
    """
    real = [entry for entry in entries if not entry.found_nothing]
    # A failure of no known revision is news only until the next job.
    real = [entry for entry in real if entry.revision or entry is real[-1]]
    place = {name: at for at, name in enumerate(dict.fromkeys(one.revision for one in real))}
    age = {entry.job.id: (place[entry.revision], at) for at, entry in enumerate(real)}

    found = []
    for (_, task), members in _by_options(entries).items():
        # A rerun that broke off, as for lack of memory, does not replace what a report said.
        ranked = sorted(members, key=lambda entry: entry.job.links.report is not None)
        latest = {entry.revision: entry for entry in ranked if entry.job.id in age}
        found.append(Series(task, members, sorted(latest.values(), key=lambda e: age[e.job.id])))
    return sorted(found, key=lambda one: age.get(one.newest.job.id, (-1, -1)), reverse=True)


def _by_options(entries: Sequence[Entry]) -> dict[tuple[str, str | None], list[Entry]]:
    options = [json.dumps(one.job.request.options() | {"task": None}) for one in entries]
    pairs = list(zip(options, entries, strict=True))
    # A job that failed before its task was known is taken to be of the latest task.
    tasks = {key: entry.task for key, entry in pairs if entry.task}
    groups: dict[tuple[str, str | None], list[Entry]] = {}
    for key, entry in pairs:
        groups.setdefault((key, entry.task or tasks.get(key)), []).append(entry)
    return groups


def _run(entry: Entry) -> str:
    return entry.job.reused_from or entry.job.id
