"""Write the fp32 graphs again with each layer at a given precision."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.contract.accuracy import Layer, Precision
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.passes.editing.prune import prune
from onnxkiln_workers.passes.fit.limits import seal
from onnxkiln_workers.passes.half.convert import to_half
from onnxkiln_workers.passes.half.ranges import watched_values
from onnxkiln_workers.passes.quantize.encoding import Encoded, Format, encode
from onnxkiln_workers.passes.quantize.experts import EncodedExperts, Experts
from onnxkiln_workers.passes.quantize.rewrite import imitate_half, quantize
from onnxkiln_workers.passes.quantize.rounding import Activations, smoothquant
from onnxkiln_workers.passes.quantize.watching import watch
from onnxkiln_workers.passes.quantize.weights import Weight, find_weights
from onnxkiln_workers.passes.releases import remove_bar
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.pipeline.quantize.convolutions import Convolutions
from onnxkiln_workers.pipeline.quantize.formats import Formats, Host
from onnxkiln_workers.pipeline.runtime.graph_files import MIN_EXTERNAL_BYTES, load_graph, save_graph
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.progress import counted, doing

Key = tuple[str, str]  # a file, and the name of a value in it
Weights = dict[Key, Weight | Experts]
Plan = Mapping[Key, Precision]  # a weight that it does not name stays in fp32

SENSITIVE = "It is among the most sensitive layers."
_OUT_OF_RANGE = "Its values leave fp16's range, or it has no fp16 kernel."


class Converter:
    """Calibrates once, and rounds each weight once for each precision."""

    def __init__(self, source: Path, check: AccuracyCheck) -> None:
        self._source, self._check = source, check
        # Whether calibration is to gather Gram matrices even before a weight needs one.
        self.expects_gptq = False
        # By the first of the weights that read them. A Gram matrix waits on disk.
        self._activations: dict[Key, Activations] = {}
        self._grams: dict[Key, Path] = {}
        self._encoded: dict[tuple[Key, Format], Encoded | EncodedExperts] = {}
        self.formats = Formats(check)
        self._planned: dict[Key, Encoded | EncodedExperts] = {}  # as the last plan has them
        self._convolutions = Convolutions(check.target)

    @cached_property
    def sizes(self) -> dict[Key, tuple[int, bool]]:
        """For each weight that can be quantized: its parameters, and whether it is multiplied."""
        sizes: dict[Key, tuple[int, bool]] = {}
        for file, model, weights in self._graphs():
            free = {key: weight for key, weight in weights.items() if weight.obstacle is None}
            sizes |= {key: (each.parameters, bool(each.products)) for key, each in free.items()}
            sizes |= self._convolutions.sizes(file, model)
        return sizes

    def build(self, precision: Precision, plan: Plan, folder: Path) -> list[Layer]:
        layers, peaks = [], self._peaks if precision == "fp16" else None
        if precision != "fp16":
            self._round(plan)
            release_free_memory()
            peaks = self._peaks_with(plan) if self._check.target.computes_in_half else None
        for file, model, weights in self._graphs():
            raised = {key for key in weights if plan.get(key, precision) != precision}
            kernels = self._convolutions.outcomes(file, model, plan)
            keep = [name for key in raised if plan[key] == "fp32" for name in weights[key].readers]
            if precision != "fp16":
                self._convolutions.lower(file, model, plan)
                quantize(model, self._codes(weights), target=self._check.target)
            if peaks is not None:
                to_half(model, keep, peaks[file], self._check.target)
            seal(model, self._check.target)
            doing(f"writing {file}")
            save_graph(model, folder / file)
            for key, weight in weights.items():
                own, reason = kernels.get(key) or (plan.get(key, "fp32"), weight.obstacle)
                if precision == "fp16":
                    is_half = weight.value.dtype == ir.DataType.FLOAT16
                    own, reason = ("fp16", None) if is_half else ("fp32", _OUT_OF_RANGE)
                elif peaks is not None and weight.value.dtype == ir.DataType.FLOAT16:
                    own = "fp16"
                layers.append(
                    Layer(
                        file=file,
                        name=weight.name,
                        parameters=weight.parameters,
                        precision=own,
                        reason=SENSITIVE if key in raised else reason,
                    )
                )
        return layers

    def build_switched(self, plan: Plan, folder: Path) -> dict[Key, int]:
        """fp32 graphs in which one layer at a time is lowered; the switch's number for each."""
        numbers = {key: n for n, (key, own) in enumerate(plan.items()) if own != "fp32"}
        for file, model, weights in self._graphs():
            switches = {weight: numbers[key] for key, weight in weights.items() if key in numbers}
            if "fp16" in plan.values():
                imitate_half(model, switches)
            else:
                self._convolutions.lower(file, model, plan, numbers)
                switches = {each: n for each, n in switches.items() if each.obstacle is None}
                quantize(model, self._codes(weights), switches, self._check.target)
            _save_mapped(model, folder / file)
        return numbers

    @cached_property
    def _mapped(self) -> list[Path]:
        """The source with its weights in another file, so that loading it again costs nothing."""
        paths = []
        for graph in counted(self._check.graphs, "reading graph"):
            model = load_graph(path := self._source / graph.file)
            tensors = (v.const_value for g in model.graphs() for v in g.initializers.values())
            if not any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors):
                _save_mapped(model, path := self._check.scratch / graph.file)
            paths.append(path)
        return paths

    def _graphs(self) -> Iterator[tuple[str, ir.Model, Weights]]:
        for path in self._mapped:
            remove_bar(model := load_graph(path))
            weights = find_weights(model, self._check.target)
            yield path.name, model, {(path.name, str(each.value.name)): each for each in weights}

    def _codes(self, weights: Weights) -> dict[Weight | Experts, Encoded | EncodedExperts]:
        return {each: self._planned[key] for key, each in weights.items() if key in self._planned}

    def _round(self, plan: Plan) -> None:
        """Give each weight its codes; those of an earlier plan are kept."""
        self._convolutions.calibrate(plan, self._observe)
        weights, hosts = dict[Key, Weight | Experts](), {}
        for file, model, own in self._graphs():
            multiplied = sum(each.parameters for each in own.values() if each.products)
            weights, hosts[file] = weights | own, Host(file, model.opset_imports[""], multiplied)
        siblings = {key: group for group in _sharing_activations(weights) for key in group}
        firsts = {key: next(iter(siblings.get(key, [key]))) for key in weights}
        widths = {k: sum(w.matrix_IO.shape[1] for w in g.values()) for k, g in siblings.items()}
        formats = {
            key: self.formats.of(hosts[key[0]], weights[key], widths.get(key, 0), own)
            for key, own in plan.items()
            if own != "fp32" and weights[key].obstacle is None  # A convolution's is no matrix.
        }
        new = {key: format for key, format in formats.items() if (key, format) not in self._encoded}
        with_gram = {firsts[key] for key, format in new.items() if format.uses_gptq(weights[key])}
        without = {key for key, seen in self._activations.items() if not seen.with_gram}
        if new and (not self._activations or with_gram & without):
            self._calibrate(set(weights) if self.expects_gptq else with_gram)
        for key in counted(new, "rounding layer"):
            first, matrices = firsts[key], [w.matrix_IO for w in siblings.get(key, {}).values()]
            divisors = smoothquant(seen := self._activations.get(first, Activations()), matrices)
            gram = np.load(self._grams[first]) if first in self._grams else None
            self._encoded[key, new[key]] = encode(weights[key], new[key], divisors, gram, seen)
        self._planned = {
            key: self.formats.with_scale(self._encoded[key, format])
            for key, format in formats.items()
        }

    def _calibrate(self, with_gram: set[Key]) -> None:
        seen: dict[Key, Activations] = {}
        readers: dict[ir.Value, list[tuple[Key, int]]] = defaultdict(list)

        def choose(_: ir.Model, weights: Weights) -> list[ir.Value]:
            values = []
            for group in _sharing_activations(weights):
                first, weight = next(iter(group.items()))
                seen[first] = Activations(first in with_gram)
                for value in sorted(weight.activations, key=lambda v: str(v.name)):
                    readers[value].append((first, len(weight.matrix_IO)))
                    values.append(value)
            return list(dict.fromkeys(values))

        for _, value, elements in self._observe(choose, peaks=False):
            for first, width in readers[value]:
                seen[first].add(elements.reshape(-1, width))
        self._activations = seen
        for number, (first, activations) in enumerate(seen.items()):
            if (gram := activations.take_gram()) is not None:
                self._grams[first] = self._check.scratch / f"gram {number}.npy"
                np.save(self._grams[first], gram)

    @cached_property
    def _peaks(self) -> dict[str, dict[str, float]]:
        return self._peaks_with({})

    def _peaks_with(self, plan: Plan) -> dict[str, dict[str, float]]:
        """Of the graphs with these weights quantized; by file, and by the value's name."""

        def choose(model: ir.Model, weights: Weights) -> list[ir.Value]:
            if plan:
                quantize(model, self._codes(weights), target=self._check.target)
            return watched_values(model)

        peaks: dict[str, dict[str, float]] = defaultdict(dict)
        for file, value, peak in self._observe(choose, peaks=True):
            name = str(value.name)
            peaks[file][name] = float(peak.max(initial=peaks[file].get(name, 0.0)))
        return peaks

    def _observe(
        self, choose: Callable[[ir.Model, Weights], list[ir.Value]], peaks: bool
    ) -> Iterator[tuple[str, ir.Value, np.ndarray]]:
        """Run the calibration cases; give the chosen values of every call, each with its file."""
        with TemporaryDirectory(dir=self._check.scratch) as folder:
            outputs: dict[str, tuple[str, ir.Value]] = {}
            for file, model, weights in self._graphs():
                watched = watch(model, choose(model, weights), f"watched {file}", peaks)
                outputs |= {output: (file, value) for output, value in watched.items()}
                if self._check.samples.reading.kind in ("tokens", "text"):
                    _drop_outputs(model, self._check.samples.reading.outputs)
                _save_mapped(model, Path(folder, file))
            runner = self._check.open(Path(folder))
            cases = counted(self._check.samples.calibration, "calibration batch")
            for call in (call for case in cases for call in runner.run(self._in_few_calls(case))):
                yield from ((*outputs[n], got) for n, got in call.outputs.items() if n in outputs)

    def _in_few_calls(self, case: Case) -> Case:
        """A step on the cache shows nothing new where the same nodes serve every call."""
        graph, *others = self._check.graphs
        if case.decoding is None or others or any(i.meaning == "flag" for i in graph.inputs):
            return case
        return replace(case, decoding=replace(case.decoding, ends=case.decoding.ends[-1:]))


def _save_mapped(model: ir.Model, path: Path) -> None:
    """For scratch. Inline weights would be in memory twice while a session opens."""
    ir.save(model, path, external_data=f"{path.name}_data", size_threshold_bytes=MIN_EXTERNAL_BYTES)


def _drop_outputs(model: ir.Model, names: tuple[str, ...]) -> None:
    """Leave placeholders. A vocabulary's logits are a fifth of a small model's work."""
    for index, output in enumerate(model.graph.outputs):
        if output.name in names and not output.uses():
            node = ir.node("Constant", [], {"value": ir.tensor(np.zeros((1, 1, 1), np.float32))})
            model.graph.append(node)
            placeholder = model.graph.outputs[index] = node.outputs[0]
            placeholder.name, output.name = output.name, f"unread {output.name}"
            placeholder.dtype = ir.DataType.FLOAT
    prune(model.graph)


def _sharing_activations(weights: Weights) -> list[dict[Key, Weight]]:
    groups: dict[frozenset[ir.Value], dict[Key, Weight]] = defaultdict(dict)
    for key, weight in weights.items():
        if weight.obstacle is None and isinstance(weight, Weight):
            groups[weight.activations][key] = weight
    return list(groups.values())
