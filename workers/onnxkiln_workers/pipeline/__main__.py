"""The child process: carry out the one order on standard input (see `contract.orders`)."""

from onnxkiln_workers.contract.orders import ORDER, Optimized, OptimizeOrder, Result, Rewritten
from onnxkiln_workers.contract.progress import Emit
from onnxkiln_workers.pipeline.runtime.process import serve
from onnxkiln_workers.startup import loading_libraries

with loading_libraries():
    from onnxkiln_workers.pipeline.run import rewrite_file, run_pipeline


def carry_out(text: bytes, emit: Emit) -> Result:
    order = ORDER.validate_json(text)
    if isinstance(order, OptimizeOrder):
        report = run_pipeline(
            *(order.request, order.output, order.scratch, emit),
            *(order.samples, order.base_roots, order.trusted_code),
            sample_file=order.sample_file,
            goals=order.goals,
        )
        return Optimized(report=report)
    return Rewritten(report=rewrite_file(order, emit))


if __name__ == "__main__":
    serve(carry_out)
