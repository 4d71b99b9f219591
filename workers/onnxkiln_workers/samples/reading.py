"""From a path, an upload or the built-in set to samples: unpack, and choose the reader."""

import os
from collections.abc import Sequence
from functools import cache
from importlib import resources
from itertools import islice
from pathlib import Path

from onnxkiln_workers.contract.samples import SampleKind, SampleLimits
from onnxkiln_workers.samples.folders import (
    FILES_PER_SAMPLE,
    files_in,
    is_clutter,
    reading,
    unzipped,
)
from onnxkiln_workers.samples.media import checked_media, media_kind
from onnxkiln_workers.samples.media_labels import with_labels
from onnxkiln_workers.samples.refusals import check_bytes, check_count, invalid, listed, shown
from onnxkiln_workers.samples.tensors import checked_tensors, is_tensors
from onnxkiln_workers.samples.text_files import read_text_file
from onnxkiln_workers.samples.texts import tidy_name
from onnxkiln_workers.samples.value import NamedFile, Samples

_DEFAULT_LIMITS = SampleLimits()
_DATA = resources.files("onnxkiln_workers.samples") / "data"


def read_samples(
    path: Path, limits: SampleLimits = _DEFAULT_LIMITS, text_column: str | None = None
) -> Samples:
    """A file, a zip, or a folder with its subfolders."""
    with reading(path):
        if not path.is_dir():
            with path.open("rb") as source:  # It may be a pipe, which has no size.
                return read_uploads(
                    [(path.name, source.read(limits.bytes + 1))], limits, text_column
                )
        paths = dict(islice(files_in(path), FILES_PER_SAMPLE * (limits.count + 1)))
        check_count(len(paths) // FILES_PER_SAMPLE, limits)
        check_bytes(sum(file.stat().st_size for file in paths.values()), limits)
        return _read(
            [(name, file.read_bytes()) for name, file in paths.items()], limits, text_column
        )


def read_uploads(
    files: Sequence[NamedFile],
    limits: SampleLimits = _DEFAULT_LIMITS,
    text_column: str | None = None,
) -> Samples:
    """One file of texts, images, clips, tensors, or a zip of these. Unnamed, content decides."""
    import filetype

    check_bytes(sum(len(data) for _, data in files), limits)
    if len(files) > 1:
        files = [file for file in files if not is_clutter(file[0])]
    if len(files) == 1 and filetype.get_type(ext="zip").match(files[0][1]):
        files = files if is_tensors(*files[0]) else unzipped(*files[0], limits)
    elif len(files) > 1 and (zips := [name for name, _ in files if name.lower().endswith(".zip")]):
        raise invalid(f"{shown(zips[0])} is a zip among other files. Put them all in one zip.")
    return _read(files, limits, text_column)


@cache
def built_in(kind: SampleKind) -> Samples:
    """Any slice of them is as varied as the whole.

    The texts have up to 150 words, and 8% are not in English. The images are drawn by
    `tests/workers/samples/draw_pictures.py`, and `record_speech.py` there has espeak-ng speak.
    """
    if folder := {"images": "images", "audio": "speech"}.get(kind):
        files = sorted((file.name, file.read_bytes()) for file in (_DATA / folder).iterdir())
        return Samples(kind, files=tuple(files))
    # A line is a sample. A tab parts a pair, and a pilcrow stands for a line break.
    lines = (_DATA / f"{kind}.txt").read_text(encoding="utf-8").splitlines()
    return Samples(kind, tuple(tuple(line.replace("¶", "\n").split("\t")) for line in lines))


def _read(files: Sequence[NamedFile], limits: SampleLimits, text_column: str | None) -> Samples:
    files, text_column = _tidily_named(files), (text_column or "").strip() or None
    if text_column and any(media_kind(*file) or is_tensors(*file) for file in files):
        raise invalid("Images, audio and tensors have no text column. Leave that option out.")
    if media := [file for file in files if media_kind(*file)]:
        taken = {name for name, _ in media}
        others = [file for file in files if file[0] not in taken]
        return with_labels(checked_media(media, limits), others)
    if tensors := [file for file in files if is_tensors(*file)]:
        return checked_tensors(tensors, limits)
    if len(files) == 1:
        return read_text_file(*files[0], limits, text_column)
    if not files:
        raise invalid("There are no files of samples. Give a file of texts, or images or audio.")
    raise invalid(
        f"None of these files is an image, audio or .npz: {listed([name for name, _ in files])}. "
        "For texts, give one file."
    )


def _tidily_named(files: Sequence[NamedFile]) -> list[NamedFile]:
    """So that a folder, its zip and an upload of its files are the same samples."""
    names = [tidy_name(name) for name, _ in files]
    shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071  (cut at a slash)
    return sorted(
        (name[shared:].encode(errors="replace").decode(), data)
        for name, (_, data) in zip(names, files, strict=True)
    )
