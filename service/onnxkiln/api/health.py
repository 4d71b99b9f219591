"""Liveness and readiness. Neither needs a key."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from onnxkiln.api.problems import documented
from onnxkiln.api.state import Deployed
from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.jobs.queue.heartbeats import living_workers

router = APIRouter(tags=["health"])


class Alive(BaseModel):
    status: Literal["ok"] = "ok"


class Ready(Alive):
    workers: int = Field(description="How many are alive. With none, jobs wait in the queue.")


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", summary="Is the process alive?")
async def liveness() -> Alive:
    return Alive()


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz", summary="Can it take jobs?", responses=documented(ErrorCode.UNAVAILABLE))
def readiness(deployment: Deployed) -> Ready:
    """Only while both the database and the storage answer."""
    deployment.artifacts.backend.check()
    return Ready(workers=len(living_workers(deployment.engine)))
