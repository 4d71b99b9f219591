"""Find generated inputs that an unknown graph takes, answers with numbers, and has room for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.exporters.bundle.answers import nan_share, reference_of
from onnxkiln_workers.exporters.bundle.cases import Case, Reference
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.inputs.generator import SINGLE
from onnxkiln_workers.exporters.onnx_source import probes
from onnxkiln_workers.exporters.onnx_source.probes import Plan, Probe
from onnxkiln_workers.exporters.onnx_source.reference import open_graphs, unrunnable
from onnxkiln_workers.exporters.onnx_source.survey import Survey
from onnxkiln_workers.pipeline.runtime.gpu_memory import OutOfGpuMemory
from onnxkiln_workers.pipeline.runtime.machine import memory_limit
from onnxkiln_workers.pipeline.runtime.progress import counted
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.pipeline.runtime.sessions import OVER_MAX_BYTES
from onnxkiln_workers.targets import Target

# What a run may take beside the weights, unless the graph takes no input that needs less.
WORKING_BYTES = 400_000_000
BYTES_PER_ELEMENT = 16  # while an input is generated
_TOO_LARGE = "it needs too much memory"

Answer = tuple[Probe, Reference]


@dataclass
class Prober:
    name: str  # in messages
    folder: Path
    graph: Graph
    survey: Survey
    target: Target
    suffix: str = ""  # of the cases' names
    notes: list[str] = field(default_factory=list)
    checked: list[Probe] = field(default_factory=list)

    def references(self) -> list[Reference]:
        """Raises if they would check nothing."""
        weights = sum(path.stat().st_size for path in self.folder.glob(f"{self.graph.file}*"))
        try:
            return self._references(WORKING_BYTES, 2 * weights)
        except KilnError as error:
            if _TOO_LARGE not in error.message and OVER_MAX_BYTES not in str(error.__cause__):
                raise
        return self._references(memory_limit() // 2, weights)

    def at(self, workload: Workload) -> Probe:
        """Inputs of just that shape."""
        inputs, rows = self.graph.inputs, tuple(workload.lengths or ())
        main, past = probes.main_input(inputs), workload.cache_length
        batch, length = workload.batch_size or len(rows), max(rows, default=SINGLE.length)
        if past and not any(item.is_cache for item in inputs):
            raise unsuitable(workload, "the graph has no cache, so leave `cache_length` out")
        if main is None or not probes.counts_rows(main) or main.is_sequence:
            raise unsuitable(workload, "no input has a batch axis, so give inputs as samples")
        if not _takes(main.dims[0], batch):
            raise unsuitable(workload, f"{main.name} takes a batch of {main.dims[0]} only")
        has_tokens = len(main.dims) in (2, 3) and not main.is_sound
        if rows and not (has_tokens and _takes(main.dims[1], length)):
            problem = f"{main.name} has no axis of tokens that takes {length}"
            raise unsuitable(workload, f"{problem}, so give `batch_size`")
        plan = Plan(batch, length, past=past, flag=bool(past), rows=rows)
        # With positions of only 0 and 1, a graph would take more tokens than it has positions.
        needs_taming = any(probe.plan.tame for probe in self.checked)
        tries = (
            reading
            for reading in probes.readings(plan, self.survey)
            if (reading.batch, reading.past) == (batch, past)
            and not (rows and (reading.length != length or reading.extent))
            and (needs_taming or not (rows and reading.tame))
        )
        room = memory_limit() // 2
        answer = self._first(self._open(room), tries, room)
        if isinstance(answer, str):
            raise unsuitable(workload, f"the graph refuses it ({answer})")
        return answer[0]

    def case(self, probe: Probe) -> Case:
        return Case(probe.name + self.suffix, probe.feed, file=self.graph.file)

    def _open(self, max_bytes: int) -> GraphRunner:
        return open_graphs(self.name, self.folder, [self.graph], self.target, max_bytes)

    def _references(self, room: int, for_weights: int) -> list[Reference]:
        inputs, runner = self.graph.inputs, self._open(room + for_weights)
        answers, refusals = {}, {}
        for plan in counted(probes.plans_for(inputs), "case"):
            answer = self._first(runner, probes.readings(plan, self.survey), room)
            if isinstance(answer, str):
                refusals[plan] = answer
            else:
                answers[plan] = answer

        switched = any(item.meaning == "flag" for item in inputs)
        is_static = all(probes.is_fixed(item.dims) for item in inputs)
        taken: dict[Plan, Answer] = {}
        for flag in dict.fromkeys(plan.flag for plan in (*answers, *refusals)):
            shares = {p: nan_share(answer[1]) for p, answer in answers.items() if p.flag == flag}
            telling = {p for p in shares if is_static or _is_telling(answers[p][0])}
            # NaN is compared only where the graph gives it on all inputs, and never NaN alone.
            wants_numbers = any(shares[plan] == 0 for plan in telling)
            for plan, share in shares.items():
                if share == 1 or (share and wants_numbers):
                    refusals[plan] = f"{answers[plan][0].name}: it gives NaN"
                    telling.discard(plan)
            if telling:
                taken |= {plan: answers[plan] for plan in shares if plan not in refusals}
            elif switched:
                taken = {}
                break
        if not taken:
            causes = sorted(refusals.values(), key=lambda cause: _TOO_LARGE not in cause)
            cause = f"it refuses the inputs generated for it ({[*causes, 'but single values'][0]})"
            raise unrunnable(self.name, cause, ", and give inputs with --samples FILE.npz")

        # Where every size is fixed, plans of different lengths differ in their values.
        distinct = {
            (probe.name, plan.padding, plan.length if is_static else 0): (probe, reference)
            for plan, (probe, reference) in taken.items()
        }
        self.checked = [probe for probe, _ in distinct.values()]
        references = [reference for _, reference in distinct.values()]
        self.notes = list(self._notes(list(refusals.values()), references))
        return references

    def _notes(self, refusals: list[str], references: list[Reference]) -> Iterator[str]:
        if refusals:
            yield (
                f"The input graph refused {len(refusals)} of the generated inputs, so they were "
                f"left out ({refusals[0]})."
            )
        if any(probe.plan.pinned is not None for probe in self.checked):
            yield (
                "The input graph declares dynamic shapes, but its trace has fixed some sizes. It "
                "was checked at those sizes; export it with dynamo=True to free them."
            )
        if any(map(nan_share, references)):
            yield (
                "The input graph gives some NaN on all generated inputs, and the result gives it "
                "at the same places. Your own inputs check more: give them as --samples FILE.npz."
            )

    def _first(self, runner: GraphRunner, tries: Iterable[Plan], room: int) -> Answer | str:
        """The first reading that runs, with the values that give the least NaN; or why none did."""
        causes = []
        for reading in tries:
            best = self._answer(runner, reading, room)
            if isinstance(best, str):
                causes.append(best)
                continue
            for other in probes.other_values(reading, self.graph.inputs):
                answer = self._answer(runner, other, room) if nan_share(best[1]) else best
                if not isinstance(answer, str):
                    best = min(best, answer, key=lambda each: nan_share(each[1]))
            return best
        return next((cause for cause in causes if _TOO_LARGE in cause), causes[0])

    def _answer(self, runner: GraphRunner, plan: Plan, room: int) -> Answer | str:
        if BYTES_PER_ELEMENT * probes.element_count(plan, self.graph.inputs) > room:
            return f"a batch of {plan.batch}: {_TOO_LARGE}"
        probe = probes.probe_of(plan, self.graph.inputs)
        try:
            (call,) = runner.run(case := self.case(probe))
        except OutOfGpuMemory:
            return f"{probe.name}: {_TOO_LARGE}"
        except MemoryError:
            raise
        except Exception as error:
            cause = _TOO_LARGE if OVER_MAX_BYTES in str(error) else one_line(error)
            return f"{probe.name}: {cause}"
        return probe, reference_of(case, call.outputs, probe.marks)


def unsuitable(workload: Workload, problem: str) -> KilnError:
    return KilnError(
        ErrorCode.INVALID_WORKLOAD,
        f"The workload {workload.name!r} does not suit this model: {problem}.",
    )


def _takes(declared: int | str | None, size: int) -> bool:
    return declared == size or not isinstance(declared, int)


def _is_telling(probe: Probe) -> bool:
    """Attention over one token checks next to nothing, and so does any graph on one value."""
    plan = probe.plan
    if plan.pinned is None:
        return plan.length > 1 or plan.past > 0
    return any(np.size(value) > 1 for value in probe.feed.values())
