"""The OpenAPI document: its route, and what it says beyond the routes' signatures."""

from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter

from onnxkiln_workers.contract.job import Event
from onnxkiln_workers.contract.validation import Problem

DESCRIPTION = """
A Hugging Face model id in; a fused, checked and benchmarked ONNX artifact out.

Start a job with `POST /optimize`, follow it at `/jobs/{id}/events`, and download
`/jobs/{id}/artifact`. Errors are RFC 9457 problem details with a stable `code`.
"""

_REFERENCE = "#/components/schemas/{model}"

OPTIMIZE_EXAMPLES: dict[str, dict[str, Any]] = {
    "minimal": {
        "summary": "Only the model; the task is inferred",
        "value": {"model_id": "sentence-transformers/all-MiniLM-L6-v2"},
    },
    "task": {
        "summary": "A named task",
        "value": {"model_id": "facebook/bart-base", "task": "text2text-generation"},
    },
    "precision": {
        "summary": "int8, calibrated and checked on your own texts",
        "value": {
            "model_id": "sentence-transformers/all-MiniLM-L6-v2",
            "precision": "int8",
            "samples": ["How do I reset my password?", "The parcel arrived two days late."],
        },
    },
    "workloads": {
        "summary": "Your own benchmark shapes, and one pass left out",
        "value": {
            "model_id": "distilbert/distilgpt2",
            "revision": "main",
            "passes": {"skip": ["expand-removal"]},
            "workloads": [
                {"name": "prefill", "lengths": [256]},
                {"name": "decode", "lengths": [1, 1], "cache_length": 256},
            ],
        },
    },
}

OPTIMIZE_BODY = {
    "required": True,
    "content": {
        "application/json": {
            "schema": {"$ref": _REFERENCE.format(model="OptimizeRequest")},
            "examples": OPTIMIZE_EXAMPLES,
        }
    },
}

EVENT_STREAM = {
    "description": "Each event's `data` is one `Event`; its `event` is that object's `type`.",
    "content": {
        "text/event-stream": {
            "schema": {
                "type": "object",
                "description": "One event of the stream.",
                "properties": {
                    "id": {"type": "string"},
                    "event": {"type": "string"},
                    "data": {
                        "type": "string",
                        "contentMediaType": "application/json",
                        "contentSchema": {"$ref": _REFERENCE.format(model="Event")},
                    },
                },
            },
            "example": "id: 3\nevent: stage_started\ndata: "
            '{"id": 3, "time": "2026-01-05T09:30:00Z", "type": "stage_started", '
            '"stage": "resolve"}\n\n',
        }
    },
}

router = APIRouter(include_in_schema=False)


@router.api_route("/openapi.json", methods=["GET", "HEAD"])
async def show_document(request: Request) -> JSONResponse:
    return JSONResponse(request.app.openapi())


def complete_document(app: FastAPI) -> None:
    """Add the types that no signature names, and drop the error body that we never send."""
    document = app.openapi()  # FastAPI keeps this very object.
    schemas = document["components"]["schemas"]
    unnamed: dict[str, Any] = {"Problem": Problem, "Event": Event}
    for name, kind in unnamed.items():
        schema = TypeAdapter(kind).json_schema(ref_template=_REFERENCE)
        for inner_name, inner in schema.pop("$defs").items():
            schemas.setdefault(inner_name, inner)
        schemas[name] = schema
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    for path in document["paths"].values():
        for operation in path.values():
            if "application/json" in operation["responses"].get("422", {}).get("content", {}):
                del operation["responses"]["422"]
