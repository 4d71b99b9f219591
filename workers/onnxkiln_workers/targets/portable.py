"""Any runtime that reads standard ONNX, such as TensorRT or OpenVINO."""

from dataclasses import replace

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.targets.target import Target, cannot_work

OPSET, IR_VERSION = 17, 8


def portable(base: Target, request: OptimizeRequest) -> Target:
    if request.precision == "int4":
        raise cannot_work(
            f"Opset {OPSET} has no 4-bit type, so the target onnx has no int4. Ask for int8, or "
            "for the target onnxruntime."
        )
    return replace(
        base,
        consumer="onnx",
        name="the target onnx",
        max_opset=OPSET,
        max_ir_version=IR_VERSION,
        has_own_operators=False,
        attends_by_row=False,  # Few compilers take sequences.
        quantizes_in_blocks=False,
        quantizes_experts=True,  # as tables, read by standard operators
        weight_alignment=1,
        decoder_precisions=("int8",),
    )
