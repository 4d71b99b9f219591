"""A request's workloads and samples: refused before the export, and made into inputs after it."""

from dataclasses import dataclass
from pathlib import Path

from onnxkiln_workers.contract.request import OptimizeRequest, Workload
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet
from onnxkiln_workers.exporters.bundle.cases import Load
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.source_model import SourceModel
from onnxkiln_workers.exporters.inputs.trials import AccuracyPlan, plan_accuracy, prepare_accuracy
from onnxkiln_workers.exporters.inputs.workloads import load_of, plan_workloads
from onnxkiln_workers.pipeline.runtime.machine import memory_limit
from onnxkiln_workers.pipeline.runtime.progress import doing


@dataclass(frozen=True)
class InputPlan:
    workloads: list[Workload]
    accuracy: AccuracyPlan | None

    @classmethod
    def of(cls, request: OptimizeRequest, source: SourceModel, samples: Path | None) -> "InputPlan":
        workloads = plan_workloads(source, request.workloads, memory_limit())
        return cls(workloads if request.benchmark else [], plan_accuracy(request, source, samples))

    def write(self, sampler: Sampler, bundle: Bundle) -> None:
        bundle.write("loads", [load_of(sampler, each) for each in self.workloads], list[Load])
        if self.accuracy is not None:
            doing("preparing the samples")
            bundle.write("accuracy", prepare_accuracy(self.accuracy, sampler), AccuracySet)
