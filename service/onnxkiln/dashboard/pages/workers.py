"""The workers that are alive, and what each is doing."""

from fastapi import Request, Response

from onnxkiln.api.state import Deployed
from onnxkiln.dashboard.rendering import page_router, render
from onnxkiln_workers.jobs.queue.heartbeats import list_workers

router = page_router()


@router.get("/ui/workers")
def show_workers(request: Request, deployment: Deployed) -> Response:
    return render(request, "workers.html", workers=list_workers(deployment.engine))
