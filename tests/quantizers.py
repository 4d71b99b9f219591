"""A quantizer for an export, with its samples stored and read again as a bundle's are."""

from onnxkiln_workers.exporters.bundle import stored
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet
from onnxkiln_workers.exporters.inputs.bounds import bounds_for
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.examples import split_samples
from onnxkiln_workers.exporters.inputs.labels import read_labels
from onnxkiln_workers.exporters.inputs.layout import describe_graphs, input_names
from onnxkiln_workers.exporters.inputs.trials import AccuracyPlan, prepare_accuracy
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.pipeline.quantize.mixed_precision import Quantizer
from onnxkiln_workers.targets import TARGETS


def quantizer_of(source, folder, samples, scratch, provider="cpu"):
    labelled = read_labels(source, samples)
    examples = split_samples(source, samples, labelled.truths)
    plan = AccuracyPlan(examples, bounds_for(source, "int8", None), True, labelled.scoring)
    graphs = describe_graphs(folder, source)
    sampler = Sampler(source, input_names(graphs))
    stored.write(scratch / "accuracy", prepare_accuracy(plan, sampler), AccuracySet)
    prepared = stored.read(scratch / "accuracy", AccuracySet)
    check = AccuracyCheck(prepared, folder, graphs, TARGETS[provider], scratch, folder)
    return Quantizer(folder, check, lambda _: None)
