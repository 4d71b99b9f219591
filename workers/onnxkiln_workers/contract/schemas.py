"""The JSON schemas of the public types: run with a folder, this module writes them."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.job import Event, Job
from onnxkiln_workers.contract.report import Report, RewriteReport
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.validation import Problem

Schema = dict[str, Any]

PUBLIC_TYPES: dict[str, Any] = {
    "request": OptimizeRequest,
    "job": Job,
    "event": Event,
    "report": Report,
    "rewrite-report": RewriteReport,
    "problem": Problem,
    "error-codes": ErrorCode,
}


def current_schemas() -> dict[str, Schema]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {name: dialect | TypeAdapter(kind).json_schema() for name, kind in PUBLIC_TYPES.items()}


def lost_names(committed: Schema, current: Schema) -> list[str]:
    """The fields, types and values of one schema that the other lacks. Additions are free."""
    return sorted(set(_names(committed, committed, "")) - set(_names(current, current, "")))


def _names(node: Any, root: Schema, path: str) -> Iterator[str]:
    if not isinstance(node, dict):
        return
    if "$ref" in node:  # Followed, because the name of a class is not public.
        yield from _names(root["$defs"][node["$ref"].rpartition("/")[2]], root, path)
    if "type" in node:
        yield f"{path}: {node['type']}"
    for value in node.get("enum", [node["const"]] if "const" in node else []):
        yield f"{path} = {value}"
    for name, member in node.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _names(member, root, f"{path}.{name}")
    for choice in node.get("anyOf", []):
        yield from _names(choice, root, path)
    discriminator = node.get("discriminator", {})
    for tag, reference in discriminator.get("mapping", {}).items():
        yield from _names({"$ref": reference}, root, f"{path}({tag})")
    yield from _names(node.get("items"), root, f"{path}[]")
    yield from _names(node.get("propertyNames"), root, f"{path}{{key}}")
    yield from _names(node.get("additionalProperties"), root, f"{path}{{}}")


def write_schemas(folder: Path) -> None:
    """Bring the committed schemas up to date, unless that would drop a published name."""
    schemas = {folder / f"{name}.json": schema for name, schema in current_schemas().items()}
    for file, schema in schemas.items():
        if file.exists() and (lost := lost_names(json.loads(file.read_text()), schema)):
            sys.exit(f"{file} would lose names that programs rely on: {', '.join(lost)}")
    folder.mkdir(parents=True, exist_ok=True)
    for file, schema in schemas.items():
        file.write_text(json.dumps(schema, indent=2) + "\n")


if __name__ == "__main__":
    write_schemas(Path(sys.argv[1] if sys.argv[1:] else "schemas"))
