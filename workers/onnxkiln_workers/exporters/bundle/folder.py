"""A bundle on disk: all that the pipeline knows of a source model.

manifest.json   what each graph, input and output is for
graphs/         the plain graphs
files/          what travels with them: configs, tokenizer, licence
cases/          the parity cases, with the source's outputs
loads           the workloads, as inputs
accuracy        the samples, as inputs, if the request needs them
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from onnxkiln_workers.exporters.bundle import stored
from onnxkiln_workers.exporters.bundle.cases import Load, Reference
from onnxkiln_workers.exporters.bundle.manifest import Manifest

T = TypeVar("T")
SNIPPET_CASE = "cases/snippet"


@dataclass(frozen=True)
class Bundle:
    folder: Path

    @property
    def plain(self) -> Path:
        return self.folder / "graphs"

    @property
    def files(self) -> Path:
        return self.folder / "files"

    @cached_property
    def manifest(self) -> Manifest:
        return self.read("manifest", Manifest)

    def reference(self, key: str) -> Reference:
        """One at a time: together they can outweigh the model."""
        return self.read(key, Reference)

    def usual_peak(self, key: str, output: str) -> float:
        """The snippet's one short input may give a lone score near zero; their scale is 1."""
        return 1.0 if key == SNIPPET_CASE else self.manifest.peaks.get(output, 0.0)

    def loads(self) -> list[Load]:
        return self.read("loads", list[Load])

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def read(self, name: str, kind: type[T]) -> T:
        return stored.read(self.folder / name, kind)

    def write(self, name: str, value: T, kind: type[T]) -> None:
        stored.write(self.folder / name, value, kind)

    def write_references(
        self, references: Iterable[Reference]
    ) -> tuple[tuple[str, ...], dict[str, float]]:
        """The manifest's `cases` and `peaks`."""
        keys: list[str] = []
        peaks: dict[str, float] = {}
        for reference in references:
            keys.append(f"cases/{len(keys)}")
            self.write(keys[-1], reference, Reference)
            for name, output in (item for _, call in reference.calls for item in call.items()):
                if output.expected is not None:
                    peaks[name] = max(peaks.get(name, 0.0), output.expected.peak)
        return tuple(keys), peaks
