"""What a consumer is given."""

from dataclasses import dataclass

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.contract.report import CheckFailed, Report
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.targets import RuntimeCheck, TargetReport
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.verify.parity import Verifier, found_in


@dataclass(frozen=True)
class Delivery:
    """The chosen build, checked and in Optimum's layout. A consumer changes folder and report."""

    request: OptimizeRequest
    build: Build
    report: Report
    verifier: Verifier

    @property
    def bundle(self) -> Bundle:
        return self.verifier.bundle

    @property
    def account(self) -> TargetReport:
        assert self.report.target is not None
        return self.report.target

    def checked_in(self, runtime: str, parity: Parity) -> None:
        """Add these lines to the report, under the runtime's name. Raises if one fails."""
        parity = found_in(runtime, parity)
        self.report.parity = Parity.join(self.report.parity, parity)
        self.account.checks.append(RuntimeCheck(runtime=runtime, done=True, passed=parity.passed))
        if not parity.passed:
            raise CheckFailed(
                ErrorCode.PARITY_FAILED,
                f"{self.report.source.model_id} is not right in {runtime}, so there is no "
                f"artifact. {parity.failure} Ask for another target.",
                self.report,
            )

    def failed_in(self, runtime: str, failure: str | None, advice: str) -> None:
        """For a fault that the source has there too, and which does not stop the delivery."""
        check = RuntimeCheck(runtime=runtime, done=True, passed=False, reason=failure)
        self.account.checks.append(check)
        self.report.notes.append(f"{advice} {failure}")

    def not_checked_in(self, runtime: str, reason: str) -> None:
        """`reason` is a sentence."""
        self.account.checks.append(RuntimeCheck(runtime=runtime, done=False, reason=reason))
        self.report.notes.append(f"The artifact was not checked in {runtime}. {reason}")
