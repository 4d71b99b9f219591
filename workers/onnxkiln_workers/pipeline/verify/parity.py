"""Compare a build's saved graphs, in a default session, with what their source gave."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxkiln_workers.contract.errors import KilnError, one_line
from onnxkiln_workers.contract.measurements import Parity, ParityCase
from onnxkiln_workers.exporters.bundle import agreement
from onnxkiln_workers.exporters.bundle.agreement import Finding, Tensors, bound_for, judge
from onnxkiln_workers.exporters.bundle.cases import Case, Line
from onnxkiln_workers.exporters.bundle.folder import SNIPPET_CASE, Bundle
from onnxkiln_workers.exporters.bundle.orders import Noise
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.producer import ProducerProcess
from onnxkiln_workers.pipeline.runtime.gpu_memory import OutOfGpuMemory, means_no_memory
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.other_runtimes import Runtime, oldest_runtime, openvino
from onnxkiln_workers.pipeline.runtime.progress import counted, doing
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.pipeline.verify.unusual_feeds import session_noise, write_unusual_feeds
from onnxkiln_workers.targets import Target

TF32_NOTE = (
    "On CUDA, parity was checked with TF32 off. The model card's snippet and the benchmark leave "
    "it on, as a default session does."
)
UNUSUAL = "axes of 1, and of sizes of their own"
_LOADING = "loading"
PADDING_NOTE = "Outputs at padded positions differ from the input graph's; no others do."

# The outputs of each of a case's calls.
Run = Callable[[Case], Iterator[Tensors]]


def found_in(runtime: str, parity: Parity) -> Parity:
    return Parity.of(c.model_copy(update={"name": f"{c.name}, in {runtime}"}) for c in parity.cases)


@dataclass
class _Findings:
    """Of one case."""

    case: Case
    lines: dict[Line, list[Finding]] = field(default_factory=lambda: defaultdict(list))
    at_padding: list[Finding] = field(default_factory=list)


@dataclass
class Verifier:
    """Checks any number of builds. A bad graph fails; it does not raise.

    A build of lower precision need only be sound: the accuracy check judges its numbers.
    """

    bundle: Bundle
    target: Target
    producer: ProducerProcess
    defaults: Tensors = field(default_factory=dict)  # as `GraphRunner`'s
    # Of the plain graphs in OpenVINO, once a build has failed there.
    plain_elsewhere: Parity | None = None
    _noise: Noise = field(default_factory=dict)
    _unusual: list[str] | None = None  # the keys of those cases

    def verify(self, build: Build) -> Build:
        exact = build.precision == "fp32"
        parity, notes = self.check_graphs(build.folder, exact)
        if parity.passed and (oldest := oldest_runtime(self.target)) and oldest.folder:
            there, _ = self.check_graphs(build.folder, exact, oldest)
            parity = Parity.join(parity, found_in(oldest.name, there))
        if parity.passed and exact and not self.target.has_own_operators:
            parity = self._broken_in(openvino(), build.folder) or parity
        if parity.passed and self.bundle.manifest.snippet and not self.bundle.manifest.towers:
            usage, more = self.check_usage(build.folder, exact)
            parity, notes = Parity.join(parity, usage), notes + more
        if self.target.provider == "cuda" and self.bundle.manifest.snippet:
            notes.append(TF32_NOTE)
        return replace(build, parity=parity, notes=(*build.notes, *notes))

    def _broken_in(self, runtime: Runtime, folder: Path) -> Parity | None:
        """Only what the passes did counts: that runtime has faults of its own."""
        if runtime.missing or (found := self.check_graphs(folder, True, runtime)[0]).passed:
            return None
        plain = self.plain_elsewhere or self.check_graphs(self.bundle.plain, True, runtime)[0]
        self.plain_elsewhere = plain
        were_right = {c.name for c in plain.cases} - {c.name for c in plain.cases if not c.passed}
        blamed = were_right | {_LOADING} if were_right else were_right
        broken = [case for case in found.cases if not case.passed and case.name in blamed]
        return found_in(runtime.name, Parity.of(broken)) if broken else None

    def check_graphs(
        self, folder: Path, exact: bool = True, runtime: Runtime | None = None
    ) -> tuple[Parity, list[str]]:
        """Unusual feeds run in our own runtime alone, which alone is known to take them."""
        manifest, takes_unusual = self.bundle.manifest, exact and runtime is None
        if takes_unusual and self._unusual is None:  # First: one model in memory at a time.
            cases = [self.bundle.reference(key).case for key in manifest.cases]
            self._unusual = write_unusual_feeds(self.bundle, cases)
            release_free_memory()
        doing(f"loading the graphs in {runtime.name}" if runtime else "loading the graphs")
        try:
            runner = GraphRunner(folder, manifest.graphs, self.target, runtime=runtime)
            runner.defaults = self.defaults
        except (KilnError, MemoryError):
            raise
        except Exception as error:
            cause = one_line(error).replace(f"{folder}/", "")
            return Parity.of([judge(_LOADING, "the graph", [Finding(None, cause)])]), []

        def examine(keys: Sequence[str], step: str) -> dict[str, _Findings]:
            def run(case: Case) -> Iterator[Tensors]:
                return (call.outputs for call in runner.run(case))

            return {key: self._examine(key, run, exact) for key in counted(keys, step)}

        found = examine(manifest.cases, "case")
        unusual = examine(self._unusual or () if takes_unusual else (), "unusual feed")
        runner.close()  # The source may have to be loaded next.
        lines, notes = self._judge(found, manifest.bound, exact)
        if unusual and Parity.of(lines).passed:
            lines += self._judge_unusual(unusual, lines)
        return Parity.of(lines), notes

    def _judge_unusual(
        self, found: dict[str, _Findings], usual: list[ParityCase]
    ) -> list[ParityCase]:
        """One line, unless some fail. The usual cases have shown how the model rounds."""
        least = max(bound_for(Finding(line.error) for line in usual), *(c.bound for c in usual))

        def lines_of(key: str, noise: Sequence[Finding] = ()) -> list[ParityCase]:
            bound = max(least, bound_for(noise))
            return [judge(*line, findings, bound) for line, findings in found[key].lines.items()]

        noise = defaultdict(list)
        missed = [key for key in found if not all(line.passed for line in lines_of(key))]
        for key, finding in session_noise(self.bundle, missed):
            noise[key].append(finding)
        # Past the cap it is no rounding: that reference is wrong.
        cap = max(least, agreement.MAX_BOUND)
        kept = [key for key in found if judge("", "", [Finding(0.0), *noise[key]], cap).passed]
        lines = [line for key in kept for line in lines_of(key, noise[key])]
        if not lines or not Parity.of(lines).passed:
            return [line for line in lines if not line.passed]
        worst = max(lines, key=lambda line: line.error or 0.0)
        finding = Finding(worst.error, f"{len(kept)} feeds, against the graphs before any pass.")
        return [judge(UNUSUAL, "all outputs", [finding], worst.bound)]

    def check_usage(self, folder: Path, exact: bool = True) -> tuple[Parity, list[str]]:
        """Use the folder as its model card says, `generate` included."""
        usage, found = self.producer.use(folder, exact), {}
        # After a first failure, the producer's process may be past telling the cause.
        failure = next((line.detail for line in usage.lines if not line.passed), None)
        if self.target.provider == "cuda" and means_no_memory(failure or ""):
            raise OutOfGpuMemory
        if (outputs := usage.outputs) is not None:
            found[SNIPPET_CASE] = self._examine(SNIPPET_CASE, lambda _: iter([outputs]), exact)
        bound = agreement.TF32_BOUND if self.target.provider == "cuda" else agreement.BOUND
        lines, notes = self._judge(found, max(bound, self.bundle.manifest.bound), exact)
        return Parity.of([*usage.lines, *lines]), notes

    def _examine(self, key: str, run: Run, exact: bool) -> _Findings:
        reference = self.bundle.reference(key)
        inputs = (each for graph in self.bundle.manifest.graphs for each in graph.inputs)
        cache = {each.fed_by for each in inputs if each.is_cache}
        found, calls = _Findings(reference.case), run(reference.case)
        for label, outputs in reference.calls:
            try:
                got = next(calls)
            except MemoryError:
                raise
            except Exception as error:
                found.lines[label, "the run"].append(Finding(None, one_line(error)))
                break
            for name, output in outputs.items():
                peak = self.bundle.usual_peak(key, name)
                if name not in got:
                    finding = Finding(None, "the graph lacks this output")
                elif output.expected is None:
                    finding = Finding(None, "the source model has no such output")
                elif exact:
                    finding = agreement.compare(got[name], output.expected, peak)
                    if output.at_padding is not None:
                        found.at_padding.append(
                            agreement.compare(got[name], output.at_padding, peak)
                        )
                else:
                    finding = agreement.soundness(got[name], output.expected, name in cache)
                found.lines[output.line].append(finding)
        return found

    def _judge(
        self, found: dict[str, _Findings], least: float, exact: bool
    ) -> tuple[list[ParityCase], list[str]]:
        """The report's lines, each with the worst error behind it, and notes."""

        def lines_of(key: str, noise: Sequence[tuple[Line, Finding]] = ()) -> list[ParityCase]:
            return [
                judge(*line, findings, max(least, bound_for(f for at, f in noise if at == line)))
                for line, findings in found[key].lines.items()
            ]

        missed = [key for key in found if any(map(agreement.is_near_miss, lines_of(key)))]
        if unmeasured := [key for key in missed if key not in self._noise]:
            self._noise |= self.producer.measure_noise(unmeasured)
        lines = []
        for key in found:
            own = lines_of(key, self._noise[key] if key in missed else ())
            sound = judge(found[key].case.name, "the run", [agreement.UNJUDGED])
            lines += own if exact else [line for line in own if not line.passed] or [sound]
        notes = agreement.widening_note(lines, least)
        at_padding = [finding for each in found.values() for finding in each.at_padding]
        if at_padding and not judge("", "", at_padding, max(c.bound for c in lines)).passed:
            notes.append(PADDING_NOTE)
        return lines, notes
