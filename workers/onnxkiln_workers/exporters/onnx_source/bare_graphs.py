"""Parity cases, workloads and samples for graphs without a task: generated, or from .npz files."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.request import OptimizeRequest, Workload
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet, Reading, Trial
from onnxkiln_workers.exporters.bundle.answers import nan_share, reference_of
from onnxkiln_workers.exporters.bundle.cases import Case, Feed, Load, Reference
from onnxkiln_workers.exporters.inputs.bounds import bounds_of
from onnxkiln_workers.exporters.inputs.examples import CALIBRATION_SHARE, MIN_TO_SPLIT
from onnxkiln_workers.exporters.onnx_source.probes import Probe, main_input
from onnxkiln_workers.exporters.onnx_source.probing import Prober, unsuitable
from onnxkiln_workers.exporters.onnx_source.reference import open_graphs
from onnxkiln_workers.exporters.onnx_source.tensor_samples import batch_of, feeds_of
from onnxkiln_workers.pipeline.runtime.progress import counted
from onnxkiln_workers.samples import Samples

PARITY_SAMPLES, BATCH_SIZE = 8, 4
# The probe runs once for each layer, so it is small.
MAX_CALIBRATION, MAX_JUDGED, PROBE_SAMPLES = 128, 256, 4
# The input graph's outputs for the judged samples stay in memory.
MAX_JUDGED_BYTES = 1e9


@dataclass
class BareGraphs:
    """Each graph is run on its own."""

    request: OptimizeRequest
    probers: list[Prober]
    feeds: list[Feed]
    notes: list[str] = field(default_factory=list)
    _output_bytes: int = 1
    _takes_batches: bool = False

    @classmethod
    def of(
        cls, request: OptimizeRequest, probers: list[Prober], samples: Samples | None, why: str
    ) -> "BareGraphs":
        """Refuses what needs a task or samples. `why` says why there is no task."""
        name = probers[0].name
        if request.task or request.logits == "last":
            option = "a task" if request.task else "last-token logits"
            raise KilnError(
                ErrorCode.UNSUPPORTED_TASK,
                f"{name} is taken as a graph without a task, as {why}. Leave {option} out.",
            )
        bounds_of("vectors", "a graph without a task", request.precision, request.accuracy)
        advice = "Give real inputs by their names with --samples FILE.npz"
        if len(probers) > 1:
            advice = "Name one of its .onnx files as the model, with --samples FILE.npz"
        if samples and (samples.kind != "tensors" or len(probers) > 1):
            problem = f"reads no texts or media, as {why}"
            if samples.kind == "tensors":
                problem = "has several graphs, and tensors are the inputs of one"
            raise KilnError(ErrorCode.INVALID_SAMPLES, f"{name} {problem}. {advice}.")
        feeds = feeds_of(samples, probers[0].graph.inputs) if samples else []
        lowers = request.precision != "fp32"
        if len(feeds) < (2 if lowers else bool(request.accuracy)):
            has = "the file holds only one, while calibrating and judging need one each"
            raise KilnError(
                ErrorCode.INVALID_SAMPLES,
                f"{request.precision if lowers else 'An accuracy bound'} needs samples, and "
                f"{has if feeds else f'{name} has none of its own, as {why}'}. {advice}.",
            )
        return cls(request, probers, feeds)

    def references(self) -> Iterator[Reference]:
        yield from self._on_samples() if self.feeds else ()
        for prober in self.probers:
            try:
                yield from prober.references()
            except KilnError as error:
                if not self.feeds or error.code != ErrorCode.UNRUNNABLE_MODEL:
                    raise
                self.notes.append("The graph refuses generated inputs, so only samples checked it.")
            self.notes += prober.notes

    def loads(self) -> list[Load]:
        """After `references`, which finds the shapes that the graphs take."""
        if self.request.workloads:
            return [self._requested(workload) for workload in self.request.workloads]
        if not self.feeds:
            return [load for prober in self.probers for load in _generated_loads(prober)]
        inputs = self.probers[0].graph.inputs
        loads = [_load(Workload(name="sample", batch_size=1), [Case("sample", self.feeds[0])])]
        if batch := batch_of(self.feeds, inputs, BATCH_SIZE) if self._takes_batches else None:
            loads.append(
                _load(Workload(name="batch", batch_size=BATCH_SIZE), [Case("batch", batch)])
            )
        return loads

    def accuracy(self) -> AccuracySet:
        request, cases = self.request, [Case("samples", feed) for feed in self.feeds]
        random.Random(0).shuffle(cases)
        count = min(MAX_CALIBRATION, max(1, int(len(cases) * CALIBRATION_SHARE)))
        calibration = cases[: count if request.precision != "fp32" else 0]
        most = max(1, min(MAX_JUDGED, int(MAX_JUDGED_BYTES / self._output_bytes)))
        judged = cases[len(calibration) :][:most]
        note = f"{len(judged)} of the samples were judged; {len(calibration)} others calibrated."
        return AccuracySet(
            Reading(),
            bounds_of("vectors", "a graph without a task", request.precision, request.accuracy),
            [[Trial(case) for case in judged]],
            calibration,
            [Trial(case) for case in calibration[:PROBE_SAMPLES]],
            len(judged),
            len(calibration),
            "request",
            notes=(note + " More would judge better." * (len(cases) < MIN_TO_SPLIT),),
        )

    def _on_samples(self) -> Iterator[Reference]:
        """Every sample is run, so that a bad one is named now, and not blamed on a build."""
        (prober,) = self.probers
        inputs = prober.graph.inputs
        runner = open_graphs(prober.name, prober.folder, [prober.graph], prober.target)
        masks = [i.name for i in inputs if i.name == "attention_mask" and len(i.dims) == 2]

        def answer(name: str, feed: Feed) -> Reference:
            (call,) = runner.run(case := Case(name, feed))
            size = sum(value.nbytes for value in call.outputs.values())
            self._output_bytes = max(self._output_bytes, size)
            return reference_of(case, call.outputs, [feed[name] for name in masks])

        # More than these are never used.
        step = math.ceil(len(self.feeds) / (MAX_CALIBRATION + MAX_JUDGED))
        self.feeds = self.feeds[::step]
        for index, feed in enumerate(counted(self.feeds, "sample")):
            number = index * step + 1  # its place in the user's file
            try:
                reference = answer(f"sample {number}", feed)
                if nan_share(reference) == 1:
                    raise ValueError("it gives only NaN")
            except MemoryError:
                raise
            except Exception as error:
                raise KilnError(
                    ErrorCode.INVALID_SAMPLES,
                    f"{prober.name} does not take sample {number} ({one_line(error)}). If the "
                    "arrays' first axis does not count samples, give each a further one that does.",
                ) from error
            if index < PARITY_SAMPLES:
                yield reference
        if batch := batch_of(self.feeds, inputs, BATCH_SIZE):
            try:
                reference = answer(f"a batch of {BATCH_SIZE} samples", batch)
            except MemoryError:
                raise
            except Exception:  # A trace may have fixed the batch.
                return
            self._takes_batches = True
            yield reference

    def _requested(self, workload: Workload) -> Load:
        if not self.feeds or workload.lengths or workload.cache_length:
            return _load(workload, [each.case(each.at(workload)) for each in self.probers])
        size, feed = workload.batch_size or 1, self.feeds[0]
        if size > 1:
            if not self._takes_batches:
                raise unsuitable(workload, "the graph takes one sample at a time")
            feed = batch_of(self.feeds, self.probers[0].graph.inputs, size) or feed
        return _load(workload, [Case(workload.name, feed)])


def _generated_loads(prober: Prober) -> Iterator[Load]:
    """Of the parity cases: the first, one with padding or else with a batch, and one on a cache."""
    uncached = [probe for probe in prober.checked if not probe.plan.past]
    batches = [probe for probe in uncached if probe.plan.batch > 1]
    cached = [probe for probe in prober.checked if probe.plan.past]
    chosen = [*uncached[:1], *batches[:2][-1:], *cached[:1]]
    for probe in {probe.name: probe for probe in chosen}.values():
        case = prober.case(probe)
        yield _load(_workload_of(probe, prober, case.name), [case])


def _workload_of(probe: Probe, prober: Prober, name: str) -> Workload:
    main = main_input(prober.graph.inputs)
    value = probe.feed[main.name] if main else None
    shape = value.shape if isinstance(value, np.ndarray) else ()
    rows = probe.plan.batch if shape[:1] == (probe.plan.batch,) else 1
    name = "".join(filter(str.isprintable, name))[:64]
    if not main or main.meaning != "ids" or shape != (rows, probe.plan.length):
        return Workload(name=name, batch_size=rows, cache_length=probe.plan.past)
    mask = next((mask for mask in probe.marks if mask.shape == shape), np.ones(shape, int))
    return Workload(name=name, lengths=mask.sum(1).tolist(), cache_length=probe.plan.past)


def _load(workload: Workload, cases: list[Case]) -> Load:
    if workload.lengths:
        return Load(workload, cases, False, sum(workload.lengths), "tokens/s")
    return Load(workload, cases, False, workload.batch_size or 1, "inputs/s")
