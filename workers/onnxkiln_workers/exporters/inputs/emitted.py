"""What a model's tokenizer and processor give for a ragged batch, and the model reads."""

from onnxkiln_workers.exporters.inputs.signature import part_config
from onnxkiln_workers.exporters.inputs.source_model import SourceModel


def emitted_inputs(source: SourceModel) -> set[str]:
    names: set[str] = set()
    if source.tokenizer is not None and source.accepts("input_ids"):
        names |= {*source.tokenizer.model_input_names}
    # With one type, every text has the same.
    if (getattr(part_config(source.config, "encoder"), "type_vocab_size", None) or 0) < 2:
        names.discard("token_type_ids")
    parts = vars(source.processor) if source.processor is not None else {}
    processor = parts.get("image_processor") or parts.get("feature_extractor") or source.processor
    own = {*getattr(processor, "model_input_names", ())}
    if hasattr(processor, "return_attention_mask"):
        own.discard("attention_mask")
        own |= {"attention_mask"} if processor.return_attention_mask else set()
    if not getattr(processor, "do_pad", True) and not hasattr(processor, "size_divisor"):
        own.discard("pixel_mask")
    return set(filter(source.accepts, names | own))
