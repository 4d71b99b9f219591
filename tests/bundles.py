"""A bundle made of a model in memory and its export, with the stages that work on it."""

import shutil
import tempfile
from pathlib import Path

from onnxkiln_workers.contract.graphs import EXACT_PASSES, PASS_NAMES
from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.contract.orders import RewriteOrder
from onnxkiln_workers.contract.report import Source
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.layout import input_names
from onnxkiln_workers.exporters.inputs.plan import InputPlan
from onnxkiln_workers.exporters.inputs.workloads import plan_workloads
from onnxkiln_workers.exporters.optimum import producer
from onnxkiln_workers.exporters.optimum.snippet import usage_signature
from onnxkiln_workers.exporters.optimum.usage import use_folder
from onnxkiln_workers.pipeline.benchmark.measure import benchmark
from onnxkiln_workers.pipeline.optimize.graphs import optimize
from onnxkiln_workers.pipeline.run import rewrite_file
from onnxkiln_workers.pipeline.verify.parity import Verifier
from onnxkiln_workers.targets import CPU


class Bundled:
    """It is its own producer, so the model need not be saved and loaded again."""

    def __init__(self, source, plain):
        self._home = tempfile.TemporaryDirectory()
        self.source, self.bundle = source, Bundle(Path(self._home.name))
        self.bundle.plain.symlink_to(plain)
        shutil.copytree(plain, self.bundle.files, ignore=shutil.ignore_patterns("*.onnx*"))
        origin = Source(model_id="model", commit=None, task=source.task, model_type="any")
        producer.describe(source, origin, "cpu", self.bundle, [])
        self.graphs, self.notes = self.bundle.manifest.graphs, list(self.bundle.manifest.notes)
        self._verifier = Verifier(self.bundle, CPU, self)

    def measure_noise(self, cases):
        return producer.noise_of(self.source, self.bundle, cases, usage_signature(self.source))

    def use(self, folder, exact):
        return use_folder(self.bundle, folder, "cpu", exact)

    def optimize(self, folder, passes=PASS_NAMES, target=CPU):
        build = optimize(self.bundle, tuple(passes), target, folder)
        assert build.error is None, build.error
        return build.graphs

    def verify(self, folder, exact=True):
        parity, notes = self._verifier.check_graphs(folder, exact)
        self.notes += notes
        return parity

    def verify_usage(self, folder, exact=True):
        return self._verifier.check_usage(folder, exact)[0]

    def verify_runs(self, folder):
        return Parity.join(self.verify(folder, False), self.verify_usage(folder, False))

    def benchmark(self, folder, workloads=None):
        plan = InputPlan(plan_workloads(self.source, workloads), None)
        plan.write(Sampler(self.source, input_names(self.graphs)), self.bundle)
        return benchmark(self.bundle, folder, CPU, print)


def rewrite(source, target, passes=EXACT_PASSES, emit=print, **options):
    given = {"provider": "cpu", "num_heads": None, "hidden_size": None} | options
    order = RewriteOrder(source=source, target=target, passes={"only": passes}, **given)
    return rewrite_file(order, emit)
