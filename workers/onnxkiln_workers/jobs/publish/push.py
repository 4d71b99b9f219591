"""One attempt to put an artifact into a repository, in one commit. It is safe to repeat."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub as hf
from pydantic import ValidationError

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.report import Report, Source
from onnxkiln_workers.jobs.publish.admission import folder_for
from onnxkiln_workers.jobs.publish.destination import Destination, Head, hub_api
from onnxkiln_workers.jobs.publish.faults import PushFailed
from onnxkiln_workers.jobs.publish.orders import Pushed
from onnxkiln_workers.jobs.publish.ownership import RECORD, Hashes, Record, plan_push

REPORT = "report.json"
_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Artifact:
    folder: Path
    report: Report
    files: dict[str, Hashes]


def read_artifact(folder: Path) -> Artifact:
    """Its report, and the files that this lists. Any other file in the folder is no part of it."""

    def damaged(why: str) -> KilnError:
        advice = "Give a folder as `optimize` or `submit -o` wrote it."
        return KilnError(
            ErrorCode.CORRUPT_ARTIFACT, f"{folder} is no whole artifact: {why}. {advice}"
        )

    name = REPORT
    try:
        report = Report.model_validate_json((folder / REPORT).read_bytes())
        if report.error or not report.files:
            raise damaged("its report lists no files")
        files = {REPORT: _hashes(folder / REPORT)}
        for entry in report.files:
            name, path = entry.path, PurePosixPath(entry.path)
            if path.is_absolute() or ".." in path.parts:
                raise damaged(f"{name!r} lies outside it")
            files[name] = _hashes(folder / name)
            if files[name].sha256 != entry.sha256:
                raise damaged(f"{name!r} has changed since it was checked")
    except OSError as error:
        raise damaged(f"{name!r} cannot be read ({error.strerror})") from None
    except ValidationError:
        raise damaged(f"its {REPORT} is not one that this onnxkiln reads") from None
    return Artifact(folder, report, files)


def push(artifact: Artifact, to: Destination) -> Pushed:
    with to.explaining():
        return _push_onto(to.head() or to.create(), artifact, to)


def push_in_turn(
    artifact: Artifact, to: Destination, overtaken: bool, ref: str | None
) -> Pushed | None:
    """None if a newer artifact takes its place.

    `overtaken` if a later job has pushed there. For a job that follows a `ref` of its source, the
    ref's history has the last word, since webhooks arrive in any order.
    """
    with to.explaining():
        head = to.head()
        older = _is_older(artifact.report.source, head.record, ref) if head and ref else None
        if overtaken if older is None else older:
            return None
        return _push_onto(head or to.create(), artifact, to)


def _is_older(source: Source, record: Record | None, ref: str) -> bool | None:
    """Than what the repository holds; None where the history does not tell."""
    if not record or record.source.lower() != source.model_id.lower():
        return None
    if record.source_commit == source.commit:
        return None
    with suppress(OSError, ValueError):
        commits = hub_api().list_repo_commits(source.model_id, revision=ref.split("/", 2)[2])
        newest_first: list[str | None] = [commit.commit_id for commit in commits]
        return newest_first.index(source.commit) > newest_first.index(record.source_commit)
    return None


def _push_onto(head: Head, artifact: Artifact, to: Destination) -> Pushed:
    report, source = artifact.report, artifact.report.source
    target = report.target.name if report.target else "onnxruntime"
    folder = folder_for(to.repository, source.model_id, target, source.format == "onnx")
    plan = plan_push(artifact.files, folder, head.files, head.record)
    notes = plan.notes
    if head.record and not (plan.write or plan.delete):
        url = to.page(head.commit, folder)
        return Pushed(commit=head.commit, url=url, notes=notes, committed=False)
    if head.record and head.record.source.lower() != source.model_id.lower():
        notes = [*notes, f"It replaced an artifact of another model, {head.record.source}."]

    record = Record(
        source=source.model_id,
        source_commit=source.commit,
        folder=folder,
        parent=head.commit,
        files=plan.ours,
    )
    changes: list[hf.CommitOperation] = [
        *map(hf.CommitOperationDelete, plan.delete),
        *(hf.CommitOperationAdd(path, artifact.folder / name) for path, name in plan.write.items()),
        hf.CommitOperationAdd(RECORD, f"{record.model_dump_json(indent=2)}\n".encode()),
    ]
    revision = f" at {source.commit[:8]}" if source.commit else ""
    title = f"Add {source.model_id}{revision} as ONNX, in {report.precision}"
    commit = to.commit(changes, head.commit, title, "Made and checked by onnxkiln.")
    arrived = to.files(commit)
    if lost := [path for path, hashes in plan.ours.items() if not hashes.match(arrived.get(path))]:
        raise PushFailed(
            f"The Hub left {lost[0]} out of commit {commit[:8]}, or changed it. Check the "
            "repository's .gitignore and .gitattributes.",
            "never",
        )
    return Pushed(commit=commit, url=to.page(commit, folder), notes=notes, committed=True)


def _hashes(file: Path) -> Hashes:
    header = f"blob {file.stat().st_size}\0".encode()
    sha256, blob = hashlib.sha256(), hashlib.sha1(header, usedforsecurity=False)
    with file.open("rb") as content:
        while chunk := content.read(_CHUNK_BYTES):
            sha256.update(chunk)
            blob.update(chunk)
    return Hashes(sha256=sha256.hexdigest(), git_blob=blob.hexdigest())
