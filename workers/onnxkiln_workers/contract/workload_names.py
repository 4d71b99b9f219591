"""The names of the default workloads, and whether a gate names a workload that there will be."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.gates import Gates, no_such_workload
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.validation import FieldError, InvalidInput

# A graph without a task has workloads named after the shape of its first input, such as "1 x 8".
_SHAPE = re.compile(r"\d|a scalar|no input")


def default_workload_names() -> tuple[str, ...]:
    """Of all kinds of model. One model has two or three of them."""
    return "single", "batch", "padded-batch", "prefill", "decode", "sample"


def check_gate_workload(request: OptimizeRequest) -> None:
    """Before the model is known. No validator does this, as a stored request may fail it."""
    name, names = request.gates and request.gates.workload, default_workload_names()
    if not name or request.workloads or name in names or _SHAPE.match(name):
        return
    guess = "".join(f" Did you mean {one!r}?" for one in get_close_matches(name.lower(), names, 1))
    raise _refusal(
        f"There is no workload {name!r}.{guess} A model's default workloads are among: "
        f"{', '.join(names)}."
    )


def require_workload(gates: Sequence[Gates], names: Sequence[str]) -> None:
    """Once the model's workloads are known. A run goes on if it is of use to any of its jobs."""
    if gates and not any(one.workload in (None, *names) for one in gates):
        raise _refusal(no_such_workload(gates[0].workload, names))


def _refusal(message: str) -> InvalidInput:
    code, message = ErrorCode.INVALID_WORKLOAD, f"gates.workload: {message}"
    return InvalidInput([FieldError(field="gates.workload", code=code, message=message)])
