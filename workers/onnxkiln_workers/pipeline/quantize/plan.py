"""A request's precision, with the samples and bounds that judge it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from onnxkiln_workers import samples as sample_files
from onnxkiln_workers.contract.accuracy import Bounds
from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.contract.progress import Emit
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.inputs.bounds import bounds_for
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.examples import Examples, split_samples
from onnxkiln_workers.exporters.inputs.signature import form_of
from onnxkiln_workers.exporters.inputs.source_model import Subject
from onnxkiln_workers.exporters.inputs.trials import Batcher, cannot_judge
from onnxkiln_workers.exporters.optimum.dummy_inputs import onnx_config_of
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.pipeline.quantize.builds import Build, build_candidates
from onnxkiln_workers.targets import TARGETS

# The service has held the request to its own limits, which this process does not know.
_NO_LIMITS = sample_files.SampleLimits(count=sys.maxsize, characters=sys.maxsize, bytes=sys.maxsize)


@dataclass(frozen=True)
class PrecisionPlan:
    request: OptimizeRequest
    subject: Subject
    examples: Examples
    bounds: Bounds

    @classmethod
    def of(
        cls, request: OptimizeRequest, subject: Subject, upload: Path | None
    ) -> "PrecisionPlan | None":
        """None if there is nothing to judge. Unsuitable samples or bounds are refused here."""
        if request.precision == "fp32" and not (upload or request.samples or request.accuracy):
            return None
        samples = None
        if upload is not None:
            samples = sample_files.load(upload)
        elif isinstance(request.samples, str):
            raise KilnError(ErrorCode.SAMPLES_NOT_FOUND, "The upload is missing. Send it again.")
        elif request.samples is not None:
            samples = sample_files.from_request(request.samples, _NO_LIMITS)
        bounds = bounds_for(subject, request.precision, request.accuracy)
        with _reading_samples():
            examples = split_samples(subject, samples)
            _require_inputs(subject, examples)
        return cls(request, subject, examples, bounds)

    def build(
        self, plain: Path, fp32: Path, verify_runs: Callable[[Path], Parity], emit: Emit
    ) -> list[Build]:
        wanted, provider = self.request.precision, self.request.provider
        decodes = form_of(self.subject).decoder is not None
        precisions = TARGETS[provider].auto_precisions(decodes) if wanted == "auto" else [wanted]
        # The fp32 artifact has passed parity, and is quicker; but it cannot be its own reference.
        reference = plain if "fp32" in precisions else fp32
        with _reading_samples():
            check = AccuracyCheck(self.subject, self.examples, self.bounds, reference, provider)
        return build_candidates(precisions, fp32, check, verify_runs, emit)


@contextmanager
def _reading_samples() -> Iterator[None]:
    try:
        yield
    except (KilnError, OSError, MemoryError):
        raise
    except Exception as error:
        raise cannot_judge(f"cannot give its samples to this model ({one_line(error)})") from error


def _require_inputs(subject: Subject, examples: Examples) -> None:
    """Refuse now, and not after the export, a model with an input that no sample fills."""
    form, names = form_of(subject), {}
    if form.source == "dummy":
        with suppress(Exception):  # The export will fail too, and says why.
            config = onnx_config_of(subject)
            names = (config.with_behavior("encoder") if form.decoder else config).inputs
    if len(names.get("input_ids", ())) > 2:
        raise cannot_judge("has no samples with several texts to choose from")
    Batcher(Sampler(subject, names), examples.medium).inputs(examples.judged[:1])
