"""What is timed: each task's default workloads, and whether a model can take a requested one.

`lengths` are the tokens in each row. With a `cache_length`, they are new tokens on top of a cache
of that length, and only that one call of the decoder is timed.
"""

from collections.abc import Sequence

import numpy as np
import psutil

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.exporters.bundle.cases import Case, Load
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.signature import Signature, part_config, signature_of
from onnxkiln_workers.exporters.inputs.source_model import SourceModel

LENGTH = 128
PADDED_BATCH = (128, 20, 35, 50, 64, 12, 90, 40)
# An encoder-decoder's output is usually shorter than its input.
CROSS_CACHE_LENGTH = 32
CAPTION_LENGTH, CAPTIONS = 12, (32, 7, 12, 9, 20, 5, 16, 10)
CLIP_SECONDS = 5
BATCH_SIZES = {"image": 4, "audio": 2, "dummy": 2}
# A rough floor on the working memory of one image, clip or dummy row.
BYTES_PER_ITEM = 4_000_000


def plan_workloads(
    source: SourceModel, requested: Sequence[Workload] | None, memory: int | None = None
) -> list[Workload]:
    """`memory` is the bytes that this process may use, where that is less than the host has."""
    signature, memory = signature_of(source), memory or psutil.virtual_memory().total
    for workload in requested or ():
        if problem := _problem(source, signature, workload, memory):
            raise KilnError(
                ErrorCode.INVALID_WORKLOAD,
                f"The workload {workload.name!r} does not suit this model: {problem}.",
            )
    return list(requested or _defaults(signature))


def load_of(sampler: Sampler, workload: Workload) -> Load:
    signature, cached = sampler.signature, workload.cache_length
    if signature.reads == "text and image":
        return _load_of_towers(sampler, workload)
    if workload.lengths is None:
        batch = workload.batch_size or 1
        if signature.reads == "dummy" and signature.decoder is None:
            cases = sampler.dummy_cases(workload.name, batch)
            return Load(workload, cases, False, batch, "inputs/s")
        calls = (cached, 1) if cached else (1,)
        case = sampler.case(workload.name, sampler.media(batch, CLIP_SECONDS), *calls)
        things = "tokens" if cached else {"image": "images", "audio": "clips"}.get(signature.reads)
        return Load(workload, [case], bool(cached), batch, f"{things or 'inputs'}/s")

    lengths = workload.lengths
    if signature.decoder == "causal":
        mask = np.pad(mask_of(lengths, "left"), [(0, 0), (cached, 0)], constant_values=1)
        ends = (cached, mask.shape[1]) if cached else (mask.shape[1],)
        case = Case(workload.name, decoding=sampler.decoding(mask, *ends))
    elif cached:
        prompts = mask_of([min(LENGTH, signature.max_length or LENGTH)] * len(lengths))
        case = sampler.case(workload.name, sampler.text(prompts), cached, max(lengths))
    else:
        case = sampler.case(workload.name, sampler.text(mask_of(lengths)), 1)
    return Load(workload, [case], bool(cached), sum(lengths), "tokens/s")


def _load_of_towers(sampler: Sampler, workload: Workload) -> Load:
    """The whole graph needs both sides: texts come with one image, and images with one text."""
    caption = min(CAPTION_LENGTH, sampler.signature.max_length or CAPTION_LENGTH)
    texts = sampler.text(sampler.text_mask(workload.lengths or [caption]))
    cases = [Case(workload.name, texts | sampler.images(workload.batch_size or 1))]
    if workload.lengths:
        return Load(workload, cases, False, sum(workload.lengths), "tokens/s")
    return Load(workload, cases, False, workload.batch_size or 1, "images/s")


def _defaults(signature: Signature) -> list[Workload]:
    if signature.reads == "text and image":
        lengths = [min(length, signature.max_length or length) for length in CAPTIONS]
        return [
            Workload(name="single", batch_size=1),
            Workload(name="batch", batch_size=BATCH_SIZES["image"]),
            Workload(name="padded-batch", lengths=lengths),
        ]
    cache_length = LENGTH if signature.decoder == "causal" else CROSS_CACHE_LENGTH
    cache_length = min(cache_length, (signature.max_decoder_length or cache_length + 1) - 1)
    first = "prefill" if signature.decoder else "single"
    if signature.reads != "text":
        single = Workload(name=first, batch_size=1)
        if signature.decoder:
            return [single, Workload(name="decode", batch_size=1, cache_length=cache_length)]
        return [single, Workload(name="batch", batch_size=BATCH_SIZES[signature.reads])]
    lengths = [min(length, signature.max_length or length) for length in PADDED_BATCH]
    workloads = [
        Workload(name=first, lengths=lengths[:1]),
        Workload(name="padded-batch", lengths=lengths),
    ]
    if signature.decoder:
        workloads.append(Workload(name="decode", lengths=[1], cache_length=cache_length))
    return workloads


def _problem(
    source: SourceModel, signature: Signature, workload: Workload, memory: int
) -> str | None:
    lengths, cached = workload.lengths, workload.cache_length
    if signature.reads == "text" and not lengths:
        return "it reads text, so give `lengths`, one for each row, in place of `batch_size`"
    has_text = signature.reads in ("text", "text and image")
    if not has_text and (lengths is not None or not workload.batch_size):
        words = {"image": "reads images", "audio": "reads audio", "dummy": "runs on dummy inputs"}
        return f"it {words[signature.reads]}, so give `batch_size` in place of `lengths`"
    if min(lengths or [workload.batch_size or 0]) < 1 or cached < 0:
        return "lengths and batch sizes start at 1, and `cache_length` at 0"
    if cached and signature.decoder is None:
        return f"a {source.task} model has no cache, so leave `cache_length` out"
    total = cached + max(lengths or [1])
    limit = signature.max_decoder_length if cached else signature.max_length if lengths else None
    if limit is not None and total > limit:
        counted = " with its cache" if cached else ""
        return f"it has {total} tokens in a row{counted}, and the model takes at most {limit}"
    needed = _least_memory(source, workload)
    if needed > memory:
        return (
            f"one run needs over {needed / 1e9:.0f} GB, and this machine has {memory / 1e9:.0f}; "
            "use fewer or shorter rows"
        )
    return None


def _least_memory(source: SourceModel, workload: Workload) -> int:
    """The bytes of one layer's attention scores and of the output."""
    if workload.lengths is None:
        return (workload.batch_size or 1) * BYTES_PER_ITEM
    config = part_config(source.config, "decoder")
    length = max(*workload.lengths, workload.cache_length)
    width = getattr(config, "hidden_size", 1)
    if source.task in ("fill-mask", "text-generation"):
        width = config.vocab_size
    heads = getattr(config, "num_attention_heads", 1)
    return 4 * len(workload.lengths) * length * (width + 2 * heads * length)
