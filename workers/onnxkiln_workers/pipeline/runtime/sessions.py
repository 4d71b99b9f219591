"""Open onnxruntime sessions as a user would, on the provider asked for and on no other."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.pipeline.runtime.gpu_memory import noticing_a_full_gpu
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit, gpu_name

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
OVER_MAX_BYTES = "is smaller than requested bytes"
_STOP_SPINNING = "session.force_spinning_stop"
FATAL_ONLY = 4  # errors arrive as exceptions; the log would repeat them in red


def require_provider(provider: Provider) -> None:
    """Fail now, before any download, unless the provider can run a node."""
    if provider == "cpu":
        return
    if CUDA not in ort.get_available_providers():
        raise no_cuda("the installed onnxruntime has no CUDA provider")
    try:
        run_a_node(provider)
    except KilnError:
        raise
    except Exception as error:
        # CUDA's own words lie in the middle of a C++ signature.
        words = re.search(r"CU\w+ failure \d+: [^;]*[^; ]", str(error))
        cause = f"it did not start ({words[0] if words else one_line(error)})"
        raise no_cuda(cause) from error


def run_a_node(provider: Provider) -> None:
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [2, 2]) for n in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", "xx", "y")], "probe", [x], [y])
    probe = onnx.helper.make_model(
        graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    with noticing_a_full_gpu(provider == "cuda"):
        open_session(probe.SerializeToString(), provider).run(None, {"x": np.eye(2, dtype="f")})


def open_session(
    model: Path | bytes,
    provider: Provider = "cpu",
    *,
    timed: bool = False,
    max_bytes: int | None = None,
    record_placement: bool = False,
    literal: bool = False,
) -> ort.InferenceSession:
    """A session with the default graph optimizations, which are part of what gets checked."""
    options = _limited(ort.SessionOptions())
    if max_bytes:  # of the CPU's memory. A run that needs more fails, with `OVER_MAX_BYTES`.
        place = ort.OrtMemoryInfo(
            "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
        )
        ort.create_and_register_allocator(place, ort.OrtArenaCfg({"max_mem": max_bytes}))
        options.add_session_config_entry("session.use_env_allocators", "1")
    if literal:  # Both of these believe the axes' names.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False
    if record_placement:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers: list[Any] = [CPU]
    if provider == "cuda":
        _load_cuda_libraries()
        # TF32 keeps 10 bits of the mantissa: fine for a timing, too coarse for parity.
        providers.insert(0, (CUDA, {} if timed else {"use_tf32": "0"}))
    source = model if isinstance(model, bytes) else str(model)
    with noticing_a_full_gpu(provider == "cuda"):
        session = ort.InferenceSession(source, options, providers=providers, enable_fallback=False)
    if provider == "cuda" and CUDA not in session.get_providers():
        driver = "" if gpu_name() else "no NVIDIA driver with a GPU was found"
        why = _load_cuda_libraries() or driver or "its message is in the log"
        raise no_cuda(f"onnxruntime could not load it and fell back to the CPU ({why})")
    return session


@cache
def _load_cuda_libraries() -> str:
    """Those that pip installed, which lie on no search path. Returns the first complaint."""
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    return printed.getvalue().partition("\n")[0]


@contextmanager
def within_the_cpu_limit() -> Iterator[None]:
    """Limit the sessions that Optimum or a snippet opens; they would count the host's cores."""
    create = ort.InferenceSession.__init__

    def limited(session: Any, model: Any, sess_options: Any = None, *args: Any, **kw: Any) -> None:
        create(session, model, _limited(sess_options or ort.SessionOptions()), *args, **kw)

    ort.InferenceSession.__init__ = limited
    try:
        yield
    finally:
        ort.InferenceSession.__init__ = create


def _limited(options: ort.SessionOptions) -> ort.SessionOptions:
    options.intra_op_num_threads = cpu_limit()
    options.log_severity_level = FATAL_ONLY
    # By default threads spin on after a run, and take the cores from whatever runs next.
    try:
        options.get_session_config_entry(_STOP_SPINNING)
    except RuntimeError:  # To set it twice would print a warning.
        options.add_session_config_entry(_STOP_SPINNING, "1")
    return options


def numpy_type(declared: str) -> np.dtype | None:
    """The dtype of a session's input, from a name such as `tensor(float)`; None if no tensor."""
    if not declared.startswith("tensor("):
        return None
    element = onnx.TensorProto.DataType.Value(declared[len("tensor(") : -1].upper())
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element))


def no_cuda(cause: str) -> KilnError:
    return KilnError(
        ErrorCode.PROVIDER_UNAVAILABLE,
        f"CUDA was asked for, but {cause}. On a machine with an NVIDIA GPU, install "
        "onnxruntime-gpu and its libraries with `make install-cuda`; or use the provider cpu.",
    )
