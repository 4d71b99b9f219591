"""Write the fp32 graphs again with each layer at a given precision."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.contract.accuracy import Layer, Precision
from onnxkiln_workers.passes.half import to_half, watched_values
from onnxkiln_workers.passes.quantize.encoding import Encoded, Format, encode
from onnxkiln_workers.passes.quantize.rewrite import imitate_half, quantize
from onnxkiln_workers.passes.quantize.rounding import Activations
from onnxkiln_workers.passes.quantize.watching import watch
from onnxkiln_workers.passes.quantize.weights import Weight, find_weights
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph, save_graph

Key = tuple[str, str]  # a file, and the name of a value in it
Plan = Mapping[Key, Precision]  # a weight that it does not name stays in fp32

SENSITIVE = "It is among the most sensitive layers."
_OUT_OF_RANGE = "Its values leave fp16's range, or it has no fp16 kernel."


class Converter:
    """Calibrates once, and rounds each weight once for each precision."""

    def __init__(self, source: Path, check: AccuracyCheck, scratch: Path) -> None:
        self._source, self._check, self._scratch = source, check, scratch
        self._encoded: dict[tuple[Key, Precision], Encoded] = {}

    @cached_property
    def sizes(self) -> dict[Key, tuple[int, bool]]:
        """For each weight that can be quantized: its parameters, and whether it is multiplied."""
        return {
            key: (weight.parameters, bool(weight.products))
            for _, _, weights in self._graphs()
            for key, weight in weights.items()
            if weight.obstacle is None
        }

    def build(self, precision: Precision, plan: Plan, folder: Path) -> list[Layer]:
        layers = []
        for file, model, weights in self._graphs():
            raised = {key for key in weights if plan.get(key, precision) != precision}
            if precision == "fp16":
                keep = [name for key in raised for name in weights[key].readers]
                to_half(model, keep, self._peaks[file], self._check.target)
            else:
                quantize(model, self._encode(plan, weights))
            save_graph(model, folder / file)
            for key, weight in weights.items():
                own, reason = plan.get(key, "fp32"), weight.obstacle
                if precision == "fp16":
                    is_half = weight.value.dtype == ir.DataType.FLOAT16
                    own, reason = ("fp16", None) if is_half else ("fp32", _OUT_OF_RANGE)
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
                quantize(model, self._encode(plan, weights), switches)
            save_graph(model, folder / file)
        return numbers

    def _graphs(self) -> Iterator[tuple[str, ir.Model, dict[Key, Weight]]]:
        for path in (self._source / graph.file for graph in self._check.graphs):
            model = load_graph(path)
            weights = find_weights(model, self._check.target)
            yield path.name, model, {(path.name, str(each.value.name)): each for each in weights}

    def _encode(self, plan: Plan, weights: dict[Key, Weight]) -> dict[Weight, Encoded]:
        encoded = {}
        for keys in _sharing_activations(weights):
            siblings = [weights[key] for key in keys]
            for key in (key for key in keys if plan.get(key, "fp32") != "fp32"):
                if (key, plan[key]) not in self._encoded:
                    format = self._format(key[0], weights[key], plan[key])
                    seen = self._activations[keys[0]]
                    self._encoded[key, plan[key]] = encode(weights[key], format, seen, siblings)
                encoded[weights[key]] = self._encoded[key, plan[key]]
        return encoded

    def _format(self, file: str, weight: Weight, precision: Precision) -> Format:
        # A merged decoder multiplies the encoder's states in its first call alone, all at once.
        graphs = {product.graph for product in weight.products}
        roles = {graph.file: graph.role for graph in self._check.graphs}
        in_steps = self._check.samples.decoder == "causal" or (
            "decoder" in roles[file] and len(graphs) != 1
        )
        in_blocks = in_steps or precision == "int4" or self._check.target.quantizes_in_blocks
        return Format(4 if precision == "int4" else 8, in_blocks)

    @cached_property
    def _activations(self) -> dict[Key, Activations]:
        """By the first of the weights that read them."""
        seen: dict[Key, Activations] = defaultdict(Activations)
        readers: dict[ir.Value, list[tuple[Key, int]]] = defaultdict(list)

        def choose(_: ir.Model, weights: dict[Key, Weight]) -> list[ir.Value]:
            values = []
            for first, *_rest in _sharing_activations(weights):
                for value in sorted(weights[first].activations, key=lambda v: str(v.name)):
                    readers[value].append((first, len(weights[first].matrix_IO)))
                    values.append(value)
            return list(dict.fromkeys(values))

        for _, value, elements in self._observe(choose, peaks=False):
            for first, width in readers[value]:
                seen[first].add(elements.reshape(-1, width))
        return seen

    @cached_property
    def _peaks(self) -> dict[str, dict[str, float]]:
        """By file, and by the value's name."""
        peaks: dict[str, dict[str, float]] = defaultdict(dict)
        for file, value, peak in self._observe(lambda model, _: watched_values(model), peaks=True):
            name = str(value.name)
            peaks[file][name] = float(peak.max(initial=peaks[file].get(name, 0.0)))
        return peaks

    def _observe(
        self, choose: Callable[[ir.Model, dict[Key, Weight]], list[ir.Value]], peaks: bool
    ) -> Iterator[tuple[str, ir.Value, np.ndarray]]:
        """Run the calibration cases; give the chosen values of every call, each with its file."""
        with TemporaryDirectory(dir=self._scratch) as folder:
            outputs: dict[str, tuple[str, ir.Value]] = {}
            for file, model, weights in self._graphs():
                watched = watch(model, choose(model, weights), f"watched {file}", peaks)
                outputs |= {output: (file, value) for output, value in watched.items()}
                save_graph(model, Path(folder, file))
            runner = self._check.open(Path(folder))
            cases = self._check.samples.calibration
            for call in (call for case in cases for call in runner.run(case)):
                yield from ((*outputs[n], got) for n, got in call.outputs.items() if n in outputs)


def _sharing_activations(weights: dict[Key, Weight]) -> list[list[Key]]:
    groups = defaultdict(list)
    for key, weight in weights.items():
        if weight.obstacle is None:
            groups[weight.activations].append(key)
    return list(groups.values())
