"""Every error leaves as RFC 9457 problem details."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy import exc
from starlette.exceptions import HTTPException

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.validation import InvalidInput, Problem, invalid_input

MEDIA_TYPE = "application/problem+json"

# Any other code says that the request was understood and is wrong: 422.
_STATUS = {
    ErrorCode.MALFORMED_REQUEST: 400,
    ErrorCode.UNAUTHORIZED: 401,
    ErrorCode.PATH_NOT_ALLOWED: 403,
    ErrorCode.PUBLISH_NOT_ALLOWED: 403,
    ErrorCode.CROSS_SITE_REQUEST: 403,
    ErrorCode.HOST_NOT_ALLOWED: 403,
    ErrorCode.ROUTE_NOT_FOUND: 404,
    ErrorCode.WEBHOOK_OFF: 404,
    ErrorCode.JOB_NOT_FOUND: 404,
    ErrorCode.NO_REPORT: 404,
    ErrorCode.NO_ARTIFACT: 404,
    ErrorCode.METHOD_NOT_ALLOWED: 405,
    ErrorCode.JOB_NOT_FINISHED: 409,
    ErrorCode.JOB_FINISHED: 409,
    ErrorCode.ARTIFACT_EXPIRED: 410,
    ErrorCode.REQUEST_TOO_LARGE: 413,
    ErrorCode.UNSUPPORTED_MEDIA_TYPE: 415,
    ErrorCode.QUEUE_FULL: 429,
    ErrorCode.INTERNAL: 500,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.STORAGE_UNUSABLE: 503,
    ErrorCode.DISK_FULL: 507,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "60"},  # A place in the queue frees when a job starts.
    503: {"Retry-After": "5"},
}

log = logging.getLogger(__name__)


def status_of(code: ErrorCode) -> int:
    return _STATUS.get(code, 422)


def problem_response(
    error: KilnError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    status = status or status_of(error.code)
    problem = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        code=error.code,
        detail=error.message,
        errors=error.mistakes if isinstance(error, InvalidInput) else [],
    )
    headers = {**_HEADERS.get(status, {}), **(headers or {})}
    return Response(problem.model_dump_json(), status, headers, MEDIA_TYPE)


def documented(*codes: ErrorCode) -> dict[int | str, dict[str, Any]]:
    """A route's error responses, for the OpenAPI document."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {
        status: {
            "description": ", ".join(f"`{code}`" for code in codes if status_of(code) == status),
            "content": content,
        }
        for status in map(status_of, codes)
    }


def answer_errors_as_problems(app: FastAPI) -> None:
    @app.exception_handler(KilnError)
    async def ours(request: Request, error: KilnError) -> Response:
        return problem_response(error)

    @app.exception_handler(RequestValidationError)
    async def parameters(request: Request, error: RequestValidationError) -> Response:
        # The first part of a location only says "query" or "header".
        return problem_response(invalid_input([e | {"loc": e["loc"][1:]} for e in error.errors()]))

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        route = f"{request.method} {request.url.path[:120]!r}"
        code, message = {
            404: (ErrorCode.ROUTE_NOT_FOUND, f"There is no route {route}. /docs lists them."),
            405: (ErrorCode.METHOD_NOT_ALLOWED, f"{route} is not allowed. /docs lists what is."),
        }.get(error.status_code, (ErrorCode.MALFORMED_REQUEST, str(error.detail)))
        return problem_response(KilnError(code, message), error.status_code, error.headers)

    @app.exception_handler(exc.OperationalError)
    @app.exception_handler(exc.InterfaceError)
    @app.exception_handler(exc.TimeoutError)  # No connection of the pool came free.
    async def database(request: Request, error: Exception) -> Response:
        log.error("The database failed: %s", getattr(error, "orig", error))
        message = "The service cannot use its database. Try again soon; its log has the cause."
        return problem_response(KilnError(ErrorCode.UNAVAILABLE, message))

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        message = "The service met an error that it did not expect. Please report it, with its log."
        return problem_response(KilnError(ErrorCode.INTERNAL, message))
