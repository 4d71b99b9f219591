"""Read what a newer service says, with its names that this release does not know."""

import operator
from copy import copy
from enum import Enum
from functools import cache, reduce
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

from pydantic import BaseModel, ValidationError, create_model

Model = TypeVar("Model", bound=BaseModel)


def parse(kind: type[Model], text: bytes | str) -> Model:
    """Of the very class if it can be, so that it equals one that was made here."""
    try:
        return kind.model_validate_json(text)
    except ValidationError:
        return tolerant(cast(Any, kind)).model_validate_json(text)


@cache
def tolerant(kind: Any) -> Any:
    """The same type, with any text in place of each closed list of names."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:  # A single value is a tag or a version, which does have to match.
        return str if len(arguments) > 1 else kind
    if origin in (Union, UnionType):
        return reduce(operator.or_, map(tolerant, arguments))
    if origin in (list, dict):
        return origin[tuple(map(tolerant, arguments))]
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        fields: dict[str, Any] = {
            name: (tolerant(cast(Any, field.annotation)), copy(field))
            for name, field in kind.model_fields.items()
        }
        options = {"extra": "ignore"}
        made = create_model(kind.__name__, __base__=kind, __cls_kwargs__=options, **fields)
        # Pickle finds a class by its name, which here is another's.
        cast(Any, made).__reduce__ = lambda self: (parse, (kind, self.model_dump_json()))
        return made
    return str if isinstance(kind, type) and issubclass(kind, Enum) else kind
