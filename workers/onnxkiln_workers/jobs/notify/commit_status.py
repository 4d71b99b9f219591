"""A job as the status of a commit on GitHub."""

import json
from dataclasses import dataclass

from onnxkiln_workers.contract.job import CommitState, Job

_MAX_DESCRIPTION = 140  # GitHub refuses a longer one.


@dataclass(frozen=True)
class CommitStatus:
    """Where a job reports. It is stored with the job, so a worker needs no GitHub settings."""

    repository: str
    commit: str
    context: str
    public_url: str | None

    @property
    def path(self) -> str:
        return f"/repos/{self.repository}/statuses/{self.commit}"

    def body(self, job: Job) -> str:
        # GitHub refuses characters of four bytes, too.
        words = "".join(c for c in " ".join(_describe(job).split()) if ord(c) <= 0xFFFF)
        if len(words) > _MAX_DESCRIPTION:
            words = words[: _MAX_DESCRIPTION - 3] + "..."
        status = {"state": state_of(job), "context": self.context, "description": words}
        if self.public_url:
            status["target_url"] = f"{self.public_url}/ui/jobs/{job.id}"
        return json.dumps(status)


def state_of(job: Job) -> CommitState:
    if not job.finished:
        return "pending"
    if job.status == "cancelled":
        return "error"
    return "success" if job.verdict == "passed" else "failure"


def _describe(job: Job) -> str:
    if not job.finished:
        return "Optimizing the model."
    if job.status == "cancelled":
        return "The job was cancelled."
    if job.error:  # The code alone: a repository may have more readers than the service.
        return f"The job failed: {job.error.code}."
    if missed := [gate for gate in job.gates if gate.verdict == "failed"]:
        return f"Missed {', '.join(gate.gate for gate in missed)}. {missed[0].message}"
    passed = sum(gate.verdict == "passed" for gate in job.gates)
    skipped = f", {len(job.gates) - passed} skipped" if passed < len(job.gates) else ""
    return "Optimized and checked." + (f" Gates: {passed} passed{skipped}." if job.gates else "")
