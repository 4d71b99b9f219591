"""A Hugging Face model in; a fused, checked and benchmarked ONNX artifact out.

    report = onnxkiln.optimize("distilbert/distilgpt2", "out", precision="int8")
    onnxkiln.Client(url).submit("distilbert/distilgpt2").wait().download("out")

The names in `__all__` are public. Every other module is internal.
"""

import importlib
import typing

__all__ = ["Client", "Error", "Job", "Report", "errors", "optimize"]

if typing.TYPE_CHECKING:
    from onnxkiln import errors
    from onnxkiln.library.client import Client, Job
    from onnxkiln.library.exceptions import Error
    from onnxkiln.library.optimize import optimize
    from onnxkiln_workers.contract.report import Report
else:
    # Each is loaded on first use, so that the command's `--help` is quick.
    _MODULES = {
        "Client": "onnxkiln.library.client",
        "Error": "onnxkiln.library.exceptions",
        "Job": "onnxkiln.library.client",
        "Report": "onnxkiln_workers.contract.report",
        "optimize": "onnxkiln.library.optimize",
    }

    def __getattr__(name):
        if name == "errors":
            return importlib.import_module("onnxkiln.errors")
        if name not in _MODULES:
            raise AttributeError(f"module 'onnxkiln' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__():
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
