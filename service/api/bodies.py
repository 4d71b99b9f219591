"""Read a request's body: only after its sender is known, and only up to a limit."""

import json

from fastapi import Request
from starlette.requests import ClientDisconnect

from workers.contract.errors import ErrorCode, KilnError

# The largest request that the limits on workloads allow is a quarter of this.
MAX_JSON_BYTES = 1 << 20


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise KilnError(
                    ErrorCode.REQUEST_TOO_LARGE,
                    f"The body is larger than the limit of {limit:,} bytes. Send a smaller one.",
                )
    except ClientDisconnect:
        raise KilnError(ErrorCode.MALFORMED_REQUEST, "The body broke off. Send it again.") from None
    return bytes(body)


async def read_json(request: Request) -> object:
    # A web page can post the other types to any address without the browser asking first.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise KilnError(
            ErrorCode.UNSUPPORTED_MEDIA_TYPE,
            "The body must be JSON. Send it with the header 'Content-Type: application/json'.",
        )
    return parse_json(await read_body(request, MAX_JSON_BYTES))


def parse_json(body: bytes) -> object:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise KilnError(
            ErrorCode.MALFORMED_REQUEST,
            f"The body is not valid JSON ({cause}). "
            'Send an object such as {"model_id": "facebook/bart-base"}.',
        ) from None
