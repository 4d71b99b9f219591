"""A job as the status of a commit on GitHub."""

import json
from dataclasses import dataclass

from onnxkiln_workers.contract.job import CommitState, Job
from onnxkiln_workers.reporting.summary import status_line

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
        words = "".join(c for c in " ".join(status_line(job).split()) if ord(c) <= 0xFFFF)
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
