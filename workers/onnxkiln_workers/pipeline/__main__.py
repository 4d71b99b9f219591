"""The child process: carry out the one order on standard input (see `contract.orders`)."""

import faulthandler
import os
import sys
import threading
import traceback

from onnxkiln_workers.contract.graphs import EXACT_PASSES
from onnxkiln_workers.contract.orders import (
    ORDER,
    Failed,
    Message,
    Optimized,
    OptimizeOrder,
    Order,
    Result,
    Rewritten,
)
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.contract.report import CheckFailed
from onnxkiln_workers.pipeline.failures import explain, without_secrets


def main() -> None:
    # Libraries print, also from C. Keep the real standard output for messages alone.
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable()
    lock = threading.Lock()

    def send(message: Message) -> None:
        with lock:
            channel.write(message.model_dump_json().encode() + b"\n")
            channel.flush()

    text = sys.stdin.buffer.read()
    if not text:  # The parent died first.
        return
    try:
        result = _carry_out(ORDER.validate_json(text), send)
    except Exception as error:
        sys.stderr.write(without_secrets(traceback.format_exc()))
        report = error.report if isinstance(error, CheckFailed) else None
        result = Failed(error=explain(error).info, report=report)
    sys.stdout.flush()
    send(result)


def _carry_out(order: Order, emit: Emit) -> Result:
    # Imported here: each takes seconds, and a rewrite needs no PyTorch.
    if isinstance(order, OptimizeOrder):
        if order.request.provider != "cpu":  # Refuse before the long import, not after it.
            from onnxkiln_workers.pipeline.runtime.sessions import require_provider

            require_provider(order.request.provider)
        emit(Log(message="Loading PyTorch and Optimum."))
        from onnxkiln_workers.pipeline.run import run_pipeline

        return Optimized(
            report=run_pipeline(
                order.request, order.output, order.scratch, emit, samples=order.samples
            )
        )

    from onnxkiln_workers.pipeline.rewrite import rewrite_file

    report = rewrite_file(
        order.source,
        order.target,
        passes=order.passes.names(default=EXACT_PASSES),
        provider=order.provider,
        num_heads=order.num_heads,
        hidden_size=order.hidden_size,
        emit=emit,
    )
    return Rewritten(report=report)


if __name__ == "__main__":
    main()
