"""What is timed: each task's default workloads, and whether a model can take a requested one.

`lengths` are the tokens in each row. With a `cache_length`, they are new tokens on top of a cache
of that length, and only that one call of the decoder is timed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import psutil

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.signature import Form, form_of, part_config
from onnxkiln_workers.exporters.inputs.source_model import Subject

LENGTH = 128
PADDED_BATCH = (128, 20, 35, 50, 64, 12, 90, 40)
# An encoder-decoder's output is usually shorter than its input.
CROSS_CACHE_LENGTH = 32
CLIP_SECONDS = 5
BATCH_SIZES = {"image": 4, "audio": 2, "dummy": 2}
# A rough floor on the working memory of one image, clip or dummy row.
BYTES_PER_ITEM = 4_000_000


@dataclass(frozen=True)
class Load:
    """A workload as inputs."""

    cases: list[Case]
    # Whether the calls before the last only fill its cache.
    last_call_only: bool
    items: int
    unit: str


def plan_workloads(
    subject: Subject, requested: Sequence[Workload] | None, memory: int | None = None
) -> list[Workload]:
    """`memory` is the bytes that this process may use, where that is less than the host has."""
    form, memory = form_of(subject), memory or psutil.virtual_memory().total
    for workload in requested or ():
        if problem := _problem(subject, form, workload, memory):
            raise KilnError(
                ErrorCode.INVALID_WORKLOAD,
                f"The workload {workload.name!r} does not suit this model: {problem}.",
            )
    return list(requested or _defaults(form))


def load_of(sampler: Sampler, workload: Workload) -> Load:
    form, cached = sampler.form, workload.cache_length
    if workload.lengths is None:
        batch = workload.batch_size or 1
        if form.source == "dummy" and form.decoder is None:
            return Load(sampler.dummy_cases(workload.name, batch), False, batch, "inputs/s")
        calls = (cached, 1) if cached else (1,)
        case = sampler.case(workload.name, sampler.media(batch, CLIP_SECONDS), *calls)
        things = "tokens" if cached else {"image": "images", "audio": "clips"}.get(form.source)
        return Load([case], bool(cached), batch, f"{things or 'inputs'}/s")

    lengths = workload.lengths
    if form.decoder == "causal":
        mask = np.pad(mask_of(lengths, "left"), [(0, 0), (cached, 0)], constant_values=1)
        ends = (cached, mask.shape[1]) if cached else (mask.shape[1],)
        case = Case(workload.name, decoding=sampler.decoding(mask, *ends))
    elif cached:
        source = mask_of([min(LENGTH, form.max_length or LENGTH)] * len(lengths))
        case = sampler.case(workload.name, sampler.text(source), cached, max(lengths))
    else:
        case = sampler.case(workload.name, sampler.text(mask_of(lengths)), 1)
    return Load([case], bool(cached), sum(lengths), "tokens/s")


def _defaults(form: Form) -> list[Workload]:
    cache_length = LENGTH if form.decoder == "causal" else CROSS_CACHE_LENGTH
    cache_length = min(cache_length, (form.max_decoder_length or cache_length + 1) - 1)
    first = "prefill" if form.decoder else "single"
    if form.source != "text":
        single = Workload(name=first, batch_size=1)
        if form.decoder:
            return [single, Workload(name="decode", batch_size=1, cache_length=cache_length)]
        return [single, Workload(name="batch", batch_size=BATCH_SIZES[form.source])]
    lengths = [min(length, form.max_length or length) for length in PADDED_BATCH]
    workloads = [
        Workload(name=first, lengths=lengths[:1]),
        Workload(name="padded-batch", lengths=lengths),
    ]
    if form.decoder:
        workloads.append(Workload(name="decode", lengths=[1], cache_length=cache_length))
    return workloads


def _problem(subject: Subject, form: Form, workload: Workload, memory: int) -> str | None:
    lengths, cached = workload.lengths, workload.cache_length
    if form.source == "text" and not lengths:
        return "it reads text, so give `lengths`, one for each row, in place of `batch_size`"
    if form.source != "text" and (lengths is not None or not workload.batch_size):
        reads = {"image": "reads images", "audio": "reads audio", "dummy": "runs on dummy inputs"}
        return f"it {reads[form.source]}, so give `batch_size` in place of `lengths`"
    if min(lengths or [workload.batch_size or 0]) < 1 or cached < 0:
        return "lengths and batch sizes start at 1, and `cache_length` at 0"
    if cached and form.decoder is None:
        return f"a {subject.task} model has no cache, so leave `cache_length` out"
    total = cached + max(lengths or [1])
    limit = form.max_decoder_length if cached else form.max_length if lengths else None
    if limit is not None and total > limit:
        counted = " with its cache" if cached else ""
        return f"it has {total} tokens in a row{counted}, and the model takes at most {limit}"
    needed = _least_memory(subject, workload)
    if needed > memory:
        return (
            f"one run needs over {needed / 1e9:.0f} GB, and this machine has {memory / 1e9:.0f}; "
            "use fewer or shorter rows"
        )
    return None


def _least_memory(subject: Subject, workload: Workload) -> int:
    """The bytes of one layer's attention scores and of the output."""
    if workload.lengths is None:
        return (workload.batch_size or 1) * BYTES_PER_ITEM
    config = part_config(subject.config, "decoder")
    length = max(*workload.lengths, workload.cache_length)
    width = getattr(config, "hidden_size", 1)
    if subject.task in ("fill-mask", "text-generation"):
        width = config.vocab_size
    heads = getattr(config, "num_attention_heads", 1)
    return 4 * len(workload.lengths) * length * (width + 2 * heads * length)
