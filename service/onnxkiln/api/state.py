"""How a route reaches the data that the application was built on."""

from typing import Annotated

from fastapi import Depends, Request

from onnxkiln_workers.jobs.deployment import Home
from onnxkiln_workers.jobs.submit.job_store import JobStore


async def _home(request: Request) -> Home:
    return request.app.state.home


async def _jobs(request: Request) -> JobStore:
    return request.app.state.home.jobs


OpenHome = Annotated[Home, Depends(_home)]
Jobs = Annotated[JobStore, Depends(_jobs)]
