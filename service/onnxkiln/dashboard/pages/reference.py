"""`/docs`: the OpenAPI document as a page."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from markupsafe import Markup

from onnxkiln.dashboard.commands import submit_command
from onnxkiln.dashboard.rendering import page_router, render

_LIMITS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "maxLength": "longest",
    "maxItems": "most items",
    "default": "default",
}

router = page_router()


@router.get("/docs")
def show_reference(request: Request) -> Response:
    return render(
        request,
        "reference.html",
        document=request.app.openapi(),
        command=lambda body: submit_command(request, body),
        type_of=_type_of,
        limits=_limits,
        prose=_prose,
    )


def _type_of(schema: Mapping[str, Any]) -> Markup:
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return Markup('<a href="#type-{0}">{0}</a>').format(name)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return Markup(" | ").join(map(_type_of, choices))
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        return Markup(" | ").join(map(json.dumps, values))
    if "items" in schema:
        return Markup("[{}]").format(_type_of(schema["items"]))
    if isinstance(inner := schema.get("additionalProperties"), dict):
        return Markup("{{name: {}}}").format(_type_of(inner))
    return Markup.escape(schema.get("format") or schema.get("type", "any"))


def _limits(schema: Mapping[str, Any]) -> str:
    merged = {**(schema.get("anyOf") or [{}])[0], **schema}
    shown = {key: merged[key] for key in _LIMITS if merged.get(key) not in (None, [], {})}
    return ", ".join(
        f"{_LIMITS[key]} {json.dumps(value).removesuffix('.0')}" for key, value in shown.items()
    )


def _prose(text: str) -> Markup:
    """Of Markdown, the descriptions use only code spans."""
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(p) if i % 2 else p for i, p in parts)
