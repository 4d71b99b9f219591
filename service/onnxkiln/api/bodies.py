"""Read a request's body: only after its sender is known, up to a limit, and while it moves."""

import asyncio
import json
from collections.abc import AsyncIterator
from itertools import accumulate
from typing import Literal

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.settings import Settings, variable

BodyLimit = Literal[
    "max_request_bytes", "max_webhook_bytes", "max_samples_bytes", "max_upload_bytes"
]

_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEPS)


async def stream_body(request: Request, setting: BodyLimit) -> AsyncIterator[bytes]:
    limit = getattr(_settings(request), setting)
    too_large = KilnError(
        ErrorCode.REQUEST_TOO_LARGE,
        f"The body is larger than the limit of {limit:,} bytes. Send a smaller one, or raise "
        f"{variable(setting)}.",
    )
    # The server has checked that this is a number. A chunked body states none.
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    received = 0
    try:
        async for chunk in _while_moving(request):
            received += len(chunk)
            if received > limit:
                raise too_large
            yield chunk
    except ClientDisconnect:
        raise KilnError(ErrorCode.MALFORMED_REQUEST, "The body broke off. Send it again.") from None


async def _while_moving(request: Request) -> AsyncIterator[bytes]:
    """Only the wait for the sender counts, and not our work on what it has sent."""
    seconds, chunks = _settings(request).read_timeout_seconds, request.stream()
    try:
        while (chunk := await asyncio.wait_for(anext(chunks, None), seconds)) is not None:
            yield chunk
    except TimeoutError:
        advice = f"Send it again, or raise {variable('read_timeout_seconds')}."
        message = f"No more of the body arrived for {seconds:g} s. {advice}"
        raise HTTPException(408, message, {"Connection": "close"}) from None


async def read_body(request: Request, setting: BodyLimit = "max_request_bytes") -> bytes:
    return b"".join([chunk async for chunk in stream_body(request, setting)])


async def read_json(request: Request) -> object:
    # A web page can post the other types to any address without the browser asking first.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise KilnError(
            ErrorCode.UNSUPPORTED_MEDIA_TYPE,
            "The body must be JSON. Send it with the header 'Content-Type: application/json'.",
        )
    return parse_json(await read_body(request), _settings(request))


def parse_json(body: bytes, settings: Settings) -> object:
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        require_shallow(text.encode(errors="replace"), settings)
        return json.loads(text)
    except ValueError as error:
        raise KilnError(
            ErrorCode.MALFORMED_REQUEST,
            f"The body is not valid JSON ({error}). "
            'Send an object such as {"model_id": "facebook/bart-base"}.',
        ) from None


def require_shallow(body: bytes, settings: Settings) -> None:
    """Judged from the brackets outside strings, before a parser recurses into them."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.split(b'"')[::2]).translate(None, _NOT_BRACKETS)
    limit = settings.max_json_depth
    if limit + 1 in accumulate(map(_STEPS.__getitem__, brackets)):
        raise KilnError(
            ErrorCode.MALFORMED_REQUEST,
            f"The JSON is nested deeper than the limit of {limit} levels "
            f"({variable('max_json_depth')}). Send a flatter body.",
        )


def _settings(request: Request) -> Settings:
    return request.app.state.deployment.settings
