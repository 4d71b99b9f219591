"""Files that transformers does not read, but that the model's own library or loader does."""

from fnmatch import fnmatch

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.checkpoint.repository import Repository

# Without these the weights are not the model, whatever its task.
_CHANGE_THE_WEIGHTS = {
    "hf_quant_config.json": "says that its weights are quantized",
    "quant_config.json": "says that its weights are quantized",
    "quantize_config.json": "says that its weights are quantized",
    "non_lora_trainables.bin": "holds tuned weights that only its own training code applies",
    "pytorch_adapter.bin": "is an AdapterHub adapter",
}
# These make the result from the model's outputs. Who names a task asks for the model alone.
_HEADS = {
    "model_head.pkl": "is a SetFit classifier",
    "value_head.*": "is a reward model's value head",
    "pytorch_model_head.bin": "is an AdapterHub head",
}
_LEFT_OUT = {
    "language_model/*": "Its n-gram language model is left out; decoding without it is worse.",
    "custom_generate/generate.py": "Its own `generate` is code, and is left out.",
    "adapter.*.*": "Its language adapters are left out; the graph has the one in its weights.",
}
_TENSORS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.pkl", "*.joblib")
# The weights in another format, and the state of a training run.
_EXPECTED = (
    *("model.*", "model-*", "pytorch_model.*", "pytorch_model-*", "adapter_model.*", "adapter.*.*"),
    *("openvino*", "consolidated*", "optimizer*", "scheduler*", "scaler*", "rng_state*"),
    *("training_args*", "random_states*", "*/*"),
)
_MAX_NAMES = 5


def check_extra_files(repository: Repository, requested_task: str | None) -> list[str]:
    """Refuses those that decide the result. Returns notes on the others."""
    for patterns, way_out in (
        (_CHANGE_THE_WEIGHTS, "Name the full model, saved with save_pretrained."),
        ({} if requested_task else _HEADS, "For the model without it, name a task."),
    ):
        for pattern, what in patterns.items():
            if found := _matching(repository, pattern):
                raise KilnError(
                    ErrorCode.UNSUPPORTED_ARCHITECTURE,
                    f"In {repository.place}, {found[0]} {what}, which cannot be exported. "
                    f"{way_out}",
                )
    notes = [
        f"The source has {found[0]}. {effect}"
        for pattern, effect in _LEFT_OUT.items()
        if (found := _matching(repository, pattern))
    ]
    if unread := sorted(
        {*_matching(repository, *_TENSORS)}
        - {*_matching(repository, *_EXPECTED), *_named(repository)}
    ):
        names = ", ".join(unread[:_MAX_NAMES]) + (", ..." if len(unread) > _MAX_NAMES else "")
        notes.append(f"transformers does not read {names}, and the artifact has nothing of that.")
    return notes


def _named(repository: Repository) -> list[str]:
    """Weights may have any name that the config or an index gives them."""
    named = []
    if "config.json" in repository.files:
        named.append(str(repository.read_json("config.json").get("transformers_weights")))
    if _matching(repository, "*.index.json"):
        named += _matching(repository, "*-of-*")
    return named


def _matching(repository: Repository, *patterns: str) -> list[str]:
    return sorted(file for file in repository.files if any(fnmatch(file, p) for p in patterns))
