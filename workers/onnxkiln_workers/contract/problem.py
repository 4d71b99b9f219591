"""The body of every HTTP error: RFC 9457 problem details with a stable code."""

from pydantic import BaseModel, Field

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.validation import FieldError


class Problem(BaseModel):
    type: str = Field("about:blank", description="Always `about:blank`; read `code`.")
    title: str = Field(description="The HTTP status, in words.")
    status: int
    code: ErrorCode
    detail: str = Field(description="The cause and what to do about it.")
    errors: list[FieldError] = Field([], description="Each mistake in the request, by field.")
