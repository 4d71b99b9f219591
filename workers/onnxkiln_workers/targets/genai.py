"""onnxruntime-genai: a decoder that the engine drives, on a CPU."""

from dataclasses import replace

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.targets.target import Target, cannot_work

ENGINE, ENGINE_RELEASE = "onnxruntime-genai", "0.18.0"
# Of onnxruntime 1.x: that release of the engine requires it.
OLDEST_ONNXRUNTIME = 31
_TASK = "text-generation"


def genai(base: Target, request: OptimizeRequest) -> Target:
    if request.task:
        _admit(request.task, "")
    if base.provider != "cpu":
        raise cannot_work(
            f"The target genai is built and checked for the CPU alone, not for {base.provider}. "
            "Ask for the provider cpu, or for the target onnxruntime."
        )
    if request.precision == "fp16":
        raise cannot_work(
            "The target genai runs on a CPU, which computes fp16 in fp32 and gains nothing by it. "
            "Ask for fp32, int8 or int4."
        )
    if request.outputs:
        raise cannot_work(
            f"{ENGINE} reads a decoder's logits and cache, and no further outputs. Leave out "
            f"{' and '.join(request.outputs)}, or ask for the target onnxruntime."
        )
    if not base.has(OLDEST_ONNXRUNTIME):
        raise cannot_work(
            f"{ENGINE} {ENGINE_RELEASE} needs onnxruntime 1.{OLDEST_ONNXRUNTIME} or later, so it "
            f"cannot run on {base.release}. Ask for a later release, or for the target onnxruntime."
        )
    return replace(
        base,
        consumer="genai",
        admit=_admit,
        oldest_release=OLDEST_ONNXRUNTIME,
        quantizes_in_blocks=True,  # Its check runs the same weights in float arithmetic.
        prefers_key_mask=False,  # The rewrite reads the causal mask and a window off the bias.
    )


def _admit(task: str, model_type: str) -> None:
    if task != _TASK:
        raise cannot_work(
            f"The target genai is for decoder-only models with the task {_TASK}, and the task is "
            f"{task}. Ask for the target onnxruntime."
        )
