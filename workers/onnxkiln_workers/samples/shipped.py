"""The built-in samples. Any slice of them is as varied as the whole."""

from functools import cache
from importlib import resources

from onnxkiln_workers.contract.samples import SampleKind
from onnxkiln_workers.samples.value import Samples

_DATA = resources.files("onnxkiln_workers.samples") / "data"


@cache
def built_in(kind: SampleKind) -> Samples:
    if kind == "images":
        from onnxkiln_workers.samples.pictures import pictures

        return Samples(kind, files=tuple(pictures()))
    if kind == "audio":
        clips = sorted((clip.name, clip.read_bytes()) for clip in (_DATA / "speech").iterdir())
        return Samples(kind, files=tuple(clips))
    # A line is a sample. A tab parts a pair, and a pilcrow stands for a line break.
    lines = (_DATA / f"{kind}.txt").read_text(encoding="utf-8").splitlines()
    return Samples(kind, tuple(tuple(line.replace("¶", "\n").split("\t")) for line in lines))
