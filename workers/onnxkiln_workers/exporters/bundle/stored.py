"""Values that hold tensors, as two files: JSON for their structure, and an .npz for the tensors."""

import json
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import GetPydanticSchema, TypeAdapter
from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

T = TypeVar("T")


def _key(array: np.ndarray, info: Any) -> str:
    if not isinstance(array, np.ndarray):  # Another member of a union.
        raise PydanticSerializationUnexpectedValue("not a tensor")
    info.context[key := str(len(info.context))] = (
        array.astype(str) if array.dtype == object else array
    )
    return key


# In the JSON, a tensor is its key in the .npz.
_BY_KEY = core_schema.json_or_python_schema(
    core_schema.with_info_after_validator_function(
        lambda key, info: info.context[key], core_schema.str_schema()
    ),
    core_schema.is_instance_schema(np.ndarray),
    serialization=core_schema.plain_serializer_function_ser_schema(_key, info_arg=True),
)
Array = Annotated[np.ndarray, GetPydanticSchema(lambda *_: _BY_KEY)]
_adapter: Any = cache(TypeAdapter)


def write(path: Path, value: T, kind: type[T]) -> None:
    arrays: dict[str, Any] = {}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").write_bytes(_adapter(kind).dump_json(value, context=arrays))
    np.savez(path.with_suffix(".npz"), allow_pickle=False, **arrays)


def read(path: Path, kind: type[T]) -> T:
    with np.load(path.with_suffix(".npz")) as arrays:
        return _adapter(kind).validate_json(path.with_suffix(".json").read_bytes(), context=arrays)


def read_config(path: Path) -> dict[str, Any]:
    """Plain JSON that travels with a model, which may lack the file."""
    return json.loads(path.read_bytes()) if path.exists() else {}
