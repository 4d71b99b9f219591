"""How a route reaches the data that the application was built on."""

from typing import Annotated

from fastapi import Depends, Request

from onnxkiln_workers.jobs.deployment import Deployment
from onnxkiln_workers.jobs.submit.job_store import JobStore


async def _deployment(request: Request) -> Deployment:
    return request.app.state.deployment


async def _jobs(request: Request) -> JobStore:
    return request.app.state.deployment.jobs


Deployed = Annotated[Deployment, Depends(_deployment)]
Jobs = Annotated[JobStore, Depends(_jobs)]
