"""A quantizer for an export, with its samples stored and read again as a bundle's are."""

from onnxkiln_workers.exporters.bundle import stored
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.inputs.bounds import bounds_for
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.examples import split_samples
from onnxkiln_workers.exporters.inputs.trials import AccuracyPlan, prepare_accuracy
from onnxkiln_workers.pipeline.quantize.mixed_precision import Quantizer
from onnxkiln_workers.pipeline.runtime.runner import ExportedModel, graph_files
from onnxkiln_workers.targets import TARGETS


def quantizer_of(subject, folder, samples, scratch, provider="cpu"):
    plan = AccuracyPlan(split_samples(subject, samples), bounds_for(subject, "int8", None), True)
    sampler = Sampler(subject, ExportedModel(folder, provider).input_names)
    stored.write(scratch / "accuracy", prepare_accuracy(plan, sampler), AccuracySet)
    prepared = stored.read(scratch / "accuracy", AccuracySet)
    graphs = tuple(
        Graph(path.name, "decoder" if "decoder" in path.name else "model", ())
        for path in graph_files(folder)
    )
    return Quantizer(prepared, folder, folder, graphs, TARGETS[provider], scratch, lambda _: None)
