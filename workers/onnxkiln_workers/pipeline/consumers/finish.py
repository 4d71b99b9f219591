"""Hand a bundle, and later the chosen build, to the module of their target."""

from onnxkiln_workers.contract.targets import RuntimeCheck
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.pipeline.consumers import genai, portable, transformers_js
from onnxkiln_workers.pipeline.consumers.costs import costs_of
from onnxkiln_workers.pipeline.consumers.delivery import Delivery
from onnxkiln_workers.pipeline.runtime.other_runtimes import oldest_runtime
from onnxkiln_workers.reporting.targets import pip_command
from onnxkiln_workers.targets import Target

_CONSUMERS = {"onnx": portable, "transformers.js": transformers_js, "genai": genai}


def admit(bundle: Bundle, target: Target) -> None:
    """Raises if these graphs cannot suit the target."""
    target.admit(bundle.manifest.source.task, bundle.manifest.source.model_type)
    if consumer := _CONSUMERS.get(target.consumer):
        consumer.admit(bundle)


def finish(delivery: Delivery) -> None:
    report, account, target = delivery.report, delivery.account, delivery.verifier.target
    report.usage = delivery.bundle.manifest.snippet
    if target.consumer in ("onnxruntime", "onnx"):  # The others change the layout.
        report.usage_in_optimum = delivery.bundle.manifest.optimum_snippet or None
    account.costs += costs_of(report, target)
    if (oldest := oldest_runtime(target)) and oldest.missing:
        delivery.not_checked_in(oldest.name, oldest.missing)
    elif oldest:  # Every build was verified there.
        account.checks.append(RuntimeCheck(runtime=oldest.name, done=True, passed=True))
    if consumer := _CONSUMERS.get(target.consumer):
        consumer.finish(delivery)
    if report.usage and not account.install:
        account.install = pip_command(report)
