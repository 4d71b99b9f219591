"""The one search over builds: which passes stay, and which precision is delivered."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

from onnxkiln_workers.contract.graphs import PassName
from onnxkiln_workers.contract.measurements import Benchmark
from onnxkiln_workers.contract.report import DroppedPass
from onnxkiln_workers.pipeline.benchmark.slowdown import Part, is_cured, slow_parts, slowdown
from onnxkiln_workers.pipeline.build import Build, Passes
from onnxkiln_workers.pipeline.half_forms import HalfForms, relative_to

# A build as the check left it, and what is wrong with it.
Check = Callable[[Build], tuple[Build, str | None]]


@dataclass(frozen=True)
class Search:
    optimize: Callable[[Passes], Build]
    verify: Callable[[Build], Build]
    # From a verified build, a candidate in each precision that the request asks for.
    quantize: Callable[[Build], list[Build]]
    benchmark: Callable[[Build], Benchmark]
    may_be_slower: Callable[[Build], bool]  # far quicker than a benchmark
    # Whether the request named its passes, which then stay even if they cost time.
    passes_are_named: bool = False
    # A verified build in fp16. Given where every lower precision runs on the kernels for that.
    halve: Callable[[Build], Build] | None = None
    # Whether a candidate that has not run the parity cases may still be timed in this process.
    times_unchecked: bool = True

    def verified(self, first: Build) -> Build:
        """The build without the passes that break parity; a failed one if it takes none to."""
        build, fault = self._check_parity(first)
        if fault is None or not build.passes:
            return build
        build.discard()
        bare, bare_fault = self._check_parity(self.optimize(()))
        if bare_fault:
            return bare
        bare.discard()
        return self._leave_out(build, fault, build.passes, self._check_parity) or build

    def lowered(self, base: Build) -> tuple[Build, list[Build]]:
        """The candidates and the build behind them: `base`, less any pass that fails in fp16."""
        candidates = self.quantize(base)
        has_failed = any(each.error for each in candidates if each.precision != "fp32")
        if not (self.halve and base.passes and has_failed):
            return base, candidates
        with closing(HalfForms(self.halve, base, candidates)) as halves:
            sound = self._sound_in_half(base, halves)
        return sound, self._remade(base, sound, candidates)

    def timed(self, base: Build, candidates: Sequence[Build]) -> list[Build]:
        """The candidates made from `base`, with their timings; made anew if a pass costs time."""
        if self.halve is None:
            return self._timed_in_fp32(base, candidates)
        full = [each for each in candidates if each.precision == "fp32"]
        lower = [each for each in candidates if each.precision != "fp32"]
        if base.passes and not self.passes_are_named and not all(each.error for each in lower):
            with closing(HalfForms(self.halve, base, lower)) as halves:
                fast = self._never_slower_in_half(base, halves)
            lower = self._remade(base, fast, lower)
        lower = [self._time_lowered(build, len(candidates) > 1) for build in lower]
        return (self._timed_in_fp32(base, full) if full else []) + lower

    def _timed_in_fp32(self, base: Build, candidates: Sequence[Build]) -> list[Build]:
        if all(build.precision != "fp32" for build in candidates):
            candidates = [self._time_lowered(build, len(candidates) > 1) for build in candidates]
            is_slow = any(build.benchmark and slowdown(build.benchmark) for build in candidates)
            if not (is_slow and self.may_be_slower(base)):
                return candidates
        # Passes are judged in fp32, so that a slow precision is not blamed on a pass.
        fast = self._never_slower(base, self._check_parity)
        candidates = self._remade(base, fast, candidates)
        return [
            replace(build, benchmark=fast.benchmark, notes=(*build.notes, *fast.notes))
            if build.precision == "fp32"
            else self._time_lowered(build, len(candidates) > 1)
            for build in candidates
        ]

    def _remade(self, base: Build, other: Build, candidates: Sequence[Build]) -> list[Build]:
        """The candidates made from `base`, in the same precisions from `other`."""
        if other.passes == base.passes:
            return list(candidates)
        for build in candidates:
            build.discard()
        precisions = {build.precision for build in candidates}
        return [build for build in self.quantize(other) if build.precision in precisions]

    def _check_half(self, halves: HalfForms, build: Build) -> tuple[Build, str | None]:
        build, fault = self._check_parity(build)
        if fault is None and (error := halves.of(build).error):
            fault = f"It failed in fp16. {error.message}"
        return build, fault

    def _sound_in_half(self, base: Build, halves: HalfForms) -> Build:
        if (error := halves.of(base).error) is None:
            return base
        check = partial(self._check_half, halves)
        bare, bare_fault = check(self.optimize(()))
        bare.discard()
        fault = f"It failed in fp16. {error.message}"
        return base if bare_fault else self._leave_out(base, fault, base.passes, check) or base

    def _never_slower_in_half(self, base: Build, halves: HalfForms) -> Build:
        """Against the plain graphs in fp16, whose own gain would hide a slow pass."""
        if halves.of(base).error:
            return base
        bare = self.optimize(())
        half = halves.of(bare)
        bare.discard()
        if half.error:
            return base
        reference = self.benchmark(half)
        in_half = replace(
            self, benchmark=lambda build: relative_to(reference, self.benchmark(halves.of(build)))
        )
        fast = in_half._never_slower(base, partial(self._check_half, halves), " with both in fp16")
        return replace(fast, benchmark=None)

    def _check_parity(self, build: Build) -> tuple[Build, str | None]:
        if build.error:
            return build, build.error.message
        build = self.verify(build)
        return build, None if build.parity.passed else f"It broke parity. {build.parity.failure}"

    def _measure(self, build: Build) -> tuple[Build, set[Part]]:
        """A part is slow if it is so in two measurements."""
        if slow := slow_parts(benchmark := self.benchmark(build)):
            slow &= slow_parts(benchmark := self.benchmark(build))
        return replace(build, benchmark=benchmark), slow

    def _time_lowered(self, build: Build, has_rivals: bool) -> Build:
        """A named precision stays even if it is slow, so it is not measured a second time."""
        if build.benchmark is None and not build.error and has_rivals:
            return self._measure(build)[0]
        if build.benchmark is None and not build.error:
            return replace(build, benchmark=self.benchmark(build))
        has_missed = build.accuracy and not build.accuracy.passed
        if build.benchmark is None and has_missed and self.times_unchecked:
            # It has not run the parity cases. Its point on the plot is not worth the job.
            with suppress(Exception):
                return replace(build, benchmark=self.benchmark(build))
        return build

    def _never_slower(self, base: Build, check: Check, setting: str = "") -> Build:
        build, slow = self._measure(base)
        assert build.benchmark is not None
        if not (cause := slowdown(build.benchmark, slow)):
            return build
        reason = f"It cost time: with it, {cause}{setting}, in two measurements."

        def check_speed(other: Build) -> tuple[Build, str | None]:
            other, fault = check(other)
            if fault is None and is_cured(faster := self.benchmark(other), slow):
                return replace(other, benchmark=faster), None
            return other, fault or reason

        active = {each.name for graph in build.graphs for each in graph.passes if each.changes}
        suspects = [name for name in build.passes if name in active and not self.passes_are_named]
        if found := self._leave_out(build, reason, suspects, check_speed):
            return found
        named = "The request named these passes, so they stay"
        why = named if self.passes_are_named else "No pass causes this"
        return replace(build, notes=(*build.notes, f"The artifact is slower: {cause}. {why}."))

    def _leave_out(
        self, build: Build, fault: str, suspects: Sequence[PassName], check: Check
    ) -> Build | None:
        """`build` without as few of the suspects as cure it. Each alone, then more at once.

        Later passes go first: they build on the earlier ones.
        """
        faults = {frozenset[PassName](): fault}

        def without(dropped: Sequence[PassName]) -> Build | None:
            if frozenset(dropped) in faults:
                return None
            other, fault = check(self.optimize(tuple(n for n in build.passes if n not in dropped)))
            if fault is None:
                return other
            other.discard()
            faults[frozenset(dropped)] = fault
            return None

        ends = [suspects[start:] for start in reversed(range(len(suspects) - 1))]
        for dropped in (*([name] for name in reversed(suspects)), *ends):
            if found := without(dropped):
                break
        else:
            return None
        for name in dropped[1:]:  # Some may only have stood in between.
            if better := without(fewer := [other for other in dropped if other != name]):
                found.discard()
                found, dropped = better, fewer

        def reason(name: PassName) -> str:
            """Of the failed build that had this pass, and the fewest of the other culprits."""
            with_it = (tried for tried in faults if name not in tried)
            return faults[max(with_it, key=lambda tried: len(tried & {*dropped}))]

        blamed = (DroppedPass(name=name, reason=reason(name)) for name in dropped)
        return replace(found, dropped=(*build.dropped, *blamed))


def choose(builds: Sequence[Build]) -> Build:
    """The fastest that passes, or else the first. A lower precision has to win beyond the noise."""
    best, *others = [build for build in builds if not build.error] or builds[:1]
    for other in others:
        if best.benchmark is None or other.benchmark is None or slowdown(other.benchmark):
            continue
        if other.benchmark.speedup.low > best.benchmark.speedup.value:
            best = other
    return best


def settled(builds: Sequence[Build], measure_longer: Callable[[Build], Build]) -> list[Build]:
    """With the one to deliver measured as long as the gates need, which may make it another."""
    found, done = list(builds), set()
    while (chosen := choose(found)).benchmark and not chosen.error and chosen.folder not in done:
        done.add(chosen.folder)
        found = [measure_longer(build) if build is chosen else build for build in found]
    return found
