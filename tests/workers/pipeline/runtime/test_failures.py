"""The libraries' real exceptions for a lack of memory or disk get the machine's error."""

from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import pytest
import torch

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.pipeline.runtime.process import explain

# More than a process can address, so asking takes nothing.
TOO_MANY = 2**56


def onnxruntime_allocates():
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> '
        "g (int64[1] shape) => (float[n] y) { y = ConstantOfShape(shape) }"
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    session.run(None, {"shape": np.array([TOO_MANY])})


def raised_by(work):
    with pytest.raises(Exception) as caught:
        work()
    return caught.value


@pytest.mark.parametrize(
    ("work", "code"),
    [
        (lambda: np.empty(TOO_MANY), ErrorCode.OUT_OF_MEMORY),
        (lambda: torch.empty(TOO_MANY), ErrorCode.OUT_OF_MEMORY),
        (onnxruntime_allocates, ErrorCode.OUT_OF_MEMORY),
        (lambda: Path("/dev/full").write_text("weights"), ErrorCode.DISK_FULL),
        (lambda: torch.ones(2) @ torch.ones(3), None),
    ],
)
def test_the_machines_fault_is_not_blamed_on_the_model(work, code):
    error = raised_by(work)
    assert explain(error).code == (code or ErrorCode.INTERNAL)
    wrapped = KilnError(ErrorCode.EXPORT_FAILED, "Optimum could not export it.")
    wrapped.__cause__ = error
    assert explain(wrapped).code == (code or ErrorCode.EXPORT_FAILED)


def test_an_unexpected_error_is_quoted_without_its_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_averysecrettoken")
    error = ValueError("hf_averysecrettoken at https://cdn.example.com/a?X-Amz-Signature=ab12")
    assert (
        "[hidden] at https://cdn.example.com/a?X-Amz-Signature=[hidden]" in explain(error).message
    )
