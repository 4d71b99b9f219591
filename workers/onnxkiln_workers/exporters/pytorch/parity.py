"""The parity cases that a PyTorch producer writes, and how far rounding alone moves them."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from onnxkiln_workers.exporters.bundle.agreement import distance
from onnxkiln_workers.exporters.bundle.cases import Reference
from onnxkiln_workers.exporters.bundle.folder import SNIPPET_CASE, Bundle
from onnxkiln_workers.exporters.bundle.orders import Noise
from onnxkiln_workers.exporters.inputs.cases import (
    ONE_TOKEN,
    Sampler,
    longest_reach,
    parity_cases,
    unreached_window,
)
from onnxkiln_workers.exporters.inputs.signature import Signature, signature_of
from onnxkiln_workers.exporters.pytorch.model import LoadedModel
from onnxkiln_workers.exporters.pytorch.reference import jittered_references, reference_of
from onnxkiln_workers.exporters.pytorch.refusal import if_pytorch_takes
from onnxkiln_workers.exporters.pytorch.shrunk import Export, check_on_a_shrunk_copy
from onnxkiln_workers.pipeline.runtime.progress import counted


def write_cases(
    source: LoadedModel,
    sampler: Sampler,
    bundle: Bundle,
    switches: tuple[Collection[int], Collection[int]],
    export: Export,
    notes: list[str],
    further: Iterable[Reference] = (),
) -> tuple[tuple[str, ...], dict[str, float]]:
    """Returns the manifest's cases and peaks.

    `switches` are the sizes that the model compared with a size while it was traced, and the
    lengths at which its rotary tables change.
    """
    near, far = _switches(source, sampler, *switches)
    if far:
        notes.append(check_on_a_shrunk_copy(source, far, bundle.folder, export))
    references = chain(_references(source, sampler, near, notes), further)
    cases, peaks = bundle.write_references(references)
    if all(bundle.reference(key).case.name == ONE_TOKEN for key in cases):
        cases = ()  # Attention over one token returns that token, whatever its scale and mask.
    return cases, peaks


def noise_of(source: LoadedModel, bundle: Bundle, cases: list[str], of_snippet: Signature) -> Noise:
    noise = {}
    for key in counted(cases, "rounding of case"):
        signature = of_snippet if key == SNIPPET_CASE else signature_of(source)
        reference = bundle.reference(key)
        noise[key] = [
            (output.line, distance(moved, output.expected, bundle.usual_peak(key, name)))
            for other in jittered_references(
                source, signature, bundle.manifest.graphs, reference.case
            )
            for (_, outputs), (_, others) in zip(reference.calls, other.calls, strict=True)
            for name, output in outputs.items()
            if output.expected and (moved := others[name].expected)
        ]
    return noise


def _switches(
    source: LoadedModel, sampler: Sampler, sizes: Collection[int], rotary: Collection[int]
) -> tuple[set[int], set[int]]:
    """The lengths past which it computes otherwise: those in the cases' reach, and the others."""
    signature = sampler.signature
    if signature.reads != "text":
        return set(), set()
    limit = signature.max_length
    switches = {size for size in sizes if limit is None or size < limit}
    switches |= {*rotary}  # Dynamic scaling begins at the config's limit.
    near = {switch for switch in switches if switch < longest_reach(source)}
    return near, switches - near | set(filter(None, [unreached_window(source, signature)]))


def _references(
    source: LoadedModel, sampler: Sampler, switches: set[int], notes: list[str]
) -> Iterator[Reference]:
    for case in counted(parity_cases(sampler, switches), "case"):
        with if_pytorch_takes(f"parity case '{case.name}'", notes):
            yield reference_of(source, sampler.signature, case, sampler.graphs)
