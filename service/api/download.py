"""A file streamed from disk, whose download can resume."""

import re

from fastapi.responses import FileResponse
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from service.api.problems import problem_response
from workers.contract.errors import ErrorCode, KilnError


def artifact_name(model_id: str) -> str:
    """Safe as a file's name, and as a word in a shell."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", model_id.rpartition("/")[2]).strip(".-")
    return f"{name or 'model'}-onnx"


class Download(FileResponse):
    """Starlette's response, which refuses a bad `Range` in plain text, with our error body."""

    chunk_size = 1 << 20  # Each chunk costs a trip to a thread; 64 kB ones bound the speed.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal: Message = {}

        async def send_unless_refused(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] >= 400:
                refusal.update(message)
            if not refusal:
                await send(message)

        await super().__call__(scope, receive, send_unless_refused)
        if refusal:
            size = Headers(raw=refusal["headers"]).get("content-range")
            error = KilnError(
                ErrorCode.MALFORMED_REQUEST,
                "The Range header names no part of the file. Leave it out to get the whole.",
            )
            headers = {"Content-Range": size} if size else None
            await problem_response(error, refusal["status"], headers)(scope, receive, send)
