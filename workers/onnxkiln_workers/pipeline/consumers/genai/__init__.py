"""The artifact for genai."""

from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.pipeline.consumers.delivery import Delivery


def admit(bundle: Bundle) -> None:
    """Right after the export: raises if these graphs cannot suit it."""


def finish(delivery: Delivery) -> None:
    raise NotImplementedError
