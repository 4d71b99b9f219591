"""The model card's usage snippet. It is run before it is printed, and holds no text of the model's.

Every snippet leaves `model`, and all but the barest leave `inputs` and either `outputs` or
`tokens`, which the verify stage compares with PyTorch's.
"""

from dataclasses import replace

from optimum.utils import is_transformers_version

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.generation.snippet import (
    MAX_IDS,
    chat_inputs,
    new_tokens,
    printed_text,
)
from onnxkiln_workers.exporters.inputs.emitted import emitted_inputs
from onnxkiln_workers.exporters.inputs.media import audio_inputs, has_fixed_window, image_inputs
from onnxkiln_workers.exporters.inputs.signature import MODALITIES, Signature, signature_of
from onnxkiln_workers.exporters.inputs.snippets import FOLDER, bare_sessions
from onnxkiln_workers.exporters.inputs.text import token_ids, vocabulary_of
from onnxkiln_workers.exporters.optimum.loader_cache import guesses_the_cache_right
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.exporters.pytorch.model import PLAIN_SEARCH

LOADERS = {
    "feature-extraction": "ORTModelForFeatureExtraction",
    "fill-mask": "ORTModelForMaskedLM",
    "text-classification": "ORTModelForSequenceClassification",
    "token-classification": "ORTModelForTokenClassification",
    "question-answering": "ORTModelForQuestionAnswering",
    "text-generation": "ORTModelForCausalLM",
    "text2text-generation": "ORTModelForSeq2SeqLM",
    "image-classification": "ORTModelForImageClassification",
    "automatic-speech-recognition": "ORTModelForCTC",
    "audio-classification": "ORTModelForAudioClassification",
    "image-to-text": "ORTModelForVision2Seq",
}
# These are checked on dummy inputs, but Optimum's class and the model's processor can show them.
SHOWN_WITH_A_PROCESSOR = {"audio-classification": "audio", "image-to-text": "image"}
# The inputs that Optimum's classes pass on to a graph.
LOADER_INPUTS = {
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "pixel_values",
    "input_values",
    "input_features",
}
TEXTS = {
    "fill-mask": 'f"The bowl is made of {tokenizer.mask_token}."',
    "question-answering": '"When was it lit?", "The kiln was lit at dawn."',
    "text-generation": '"The kiln was lit at dawn, and"',
}
TEXT = '"The kiln was lit at dawn."'
RESULTS = {
    "feature-extraction": ["print(outputs.last_hidden_state.shape)"],
    "text-classification": ["print(model.config.id2label[int(outputs.logits[0].argmax())])"],
    "image-classification": ["print(model.config.id2label[int(outputs.logits[0].argmax())])"],
    "audio-classification": ["print(model.config.id2label[int(outputs.logits[0].argmax())])"],
    "token-classification": [
        "print([model.config.id2label[int(i)] for i in outputs.logits[0].argmax(-1)])"
    ],
    "fill-mask": ["print(outputs.logits[0].argmax(-1))"],
    "question-answering": ["print(outputs.start_logits.argmax(), outputs.end_logits.argmax())"],
    "automatic-speech-recognition": ["print(outputs.logits[0].argmax(-1))"],
}
WORDED_RESULTS = {
    "fill-mask": [
        'masked = inputs["input_ids"] == tokenizer.mask_token_id',
        "print(tokenizer.decode(outputs.logits[masked].argmax(-1)))",
    ],
    "question-answering": [
        "start, end = outputs.start_logits.argmax(), outputs.end_logits.argmax()",
        'print(tokenizer.decode(inputs["input_ids"][0, start : end + 1]))',
    ],
    "automatic-speech-recognition": ["print(tokenizer.decode(outputs.logits[0].argmax(-1)))"],
}
# Optimum's classes bind each input's address as one on the GPU. A session takes host arrays.
TO_THE_GPU = 'inputs = {name: value.to("cuda") for name, value in inputs.items()}'
# Without this, Optimum's class raises, and PyTorch silently attends to the padding.
MASK_REPAIR = [
    "# transformers 4.49 forgets the encoder's mask while generating; from 4.50, leave this out.",
    "prepare = model.prepare_inputs_for_generation",
    "model.prepare_inputs_for_generation = lambda *args, **kwargs: (",
    '    prepare(*args, **kwargs) | {"attention_mask": kwargs.get("attention_mask")}',
    ")",
]


def needs_mask_repair(signature: Signature) -> bool:
    reads_mask = signature.decoder == "cross" and signature.reads == "text"
    return reads_mask and is_transformers_version("<", "4.50")


def usage_signature(source: TorchModel) -> Signature:
    """What the snippet feeds the model, which may be more than the parity cases do."""
    signature, model = signature_of(source), source.model
    reads = MODALITIES.get(model.main_input_name)
    if source.has_towers:  # They have a snippet of their own.
        return replace(signature, reads="dummy")
    if source.task == "feature-extraction" and signature.outputs:
        return replace(signature, outputs=(*signature.outputs, *_shown_outputs(source)))
    if source.processor is None or not reads or reads != SHOWN_WITH_A_PROCESSOR.get(source.task):
        return signature
    if source.task == "image-to-text":
        settings = model.generation_config
        # Without a first token, `generate` needs a prompt that only the model's authors know.
        if not signature.decoder or settings.decoder_start_token_id is None:
            return signature
    return replace(signature, reads=reads, outputs=("logits",))


def _shown_outputs(source: TorchModel) -> list[str]:
    """Embeddings that the model's own class returns, and Optimum's does not."""
    return [name for name in source.additions.outputs if name.endswith("_embeds")]


def loader_can_bind(source: TorchModel) -> bool:
    """With IO binding, its default on CUDA, Optimum's loader must know each output's size ahead."""
    signature = usage_signature(source)
    if not signature.decoder:
        further = source.additions.outputs.items()
        if any(axis.startswith(name) for name, axes in further for axis in axes.values()):
            return False
        # It must guess the number of patches or frames: from the samples, or without an adapter.
        return signature.reads == "text" or source.task.endswith("-classification")
    # It gives an encoder-decoder's logits a row for every token.
    is_cut_short = source.last_logits and signature.decoder == "cross"
    return not is_cut_short and guesses_the_cache_right(source)


def usage_snippet(source: TorchModel, provider: Provider = "cpu", inputs_only: bool = False) -> str:
    """With `inputs_only`, just the part that makes `inputs`."""
    signature = usage_signature(source)
    if signature.reads == "text" and not _text_fits(source, signature):
        source = replace(source, tokenizer=None)
    if signature.reads == "dummy":
        return bare_sessions(provider)
    declared = () if signature.decoder else source.export_config().inputs
    # Optimum declares a decoder's inputs also for an encoder that was saved without its decoder.
    names = {name for name in declared if source.accepts(name)}
    names = (names | set(source.additions.optional_inputs)) - _left_out(source)
    loader = LOADERS[source.task]
    if signature.reads == "audio" and signature.decoder:
        loader = "ORTModelForSpeechSeq2Seq"
    on = ', provider="CUDAExecutionProvider"' if provider == "cuda" else ""
    if on and not loader_can_bind(source):
        on += ", use_io_binding=False"
    setup = [FOLDER] if inputs_only else [FOLDER, f"model = {loader}.from_pretrained(folder{on})"]
    classes = []
    worded = signature.reads == "text" or signature.decoder or source.task in WORDED_RESULTS
    if worded and source.tokenizer is not None:
        classes.append("AutoTokenizer")
        setup.append("tokenizer = AutoTokenizer.from_pretrained(folder)")
    if source.processor is not None and signature.reads != "text":
        classes.append(
            "AutoImageProcessor" if signature.reads == "image" else "AutoFeatureExtractor"
        )
        setup.append(f"processor = {classes[-1]}.from_pretrained(folder)")

    if needs_mask_repair(signature):
        setup += MASK_REPAIR

    body = _inputs(source, signature, names)
    body += [] if inputs_only else _call(source, signature, names, body, provider)
    code = "\n".join(body)
    imports = [
        *(["import numpy as np"] if "np." in code else []),
        *(["import torch"] if "torch." in code else []),
        f"from optimum.onnxruntime import {loader}",
        *(["from PIL import Image"] if "Image." in code else []),
        *([f"from transformers import {', '.join(sorted(classes))}"] if classes else []),
    ]
    return "\n\n".join("\n".join(lines) for lines in (imports, setup, body)) + "\n"


def _left_out(source: TorchModel) -> set[str]:
    """The optional inputs that no tokenizer or processor gives."""
    return set(source.additions.optional_inputs) - emitted_inputs(source)


def _text_fits(source: TorchModel, signature: Signature) -> bool:
    """Whether the tokenizer turns the snippet's sentence into ids that the model can take."""
    causal = signature.decoder == "causal"
    ids = token_ids(source, "decoder" if causal else "encoder", TEXTS.get(source.task, TEXT))
    needed = len(ids) + (new_tokens(signature) if causal else 0)
    return bool(ids) and needed <= (signature.max_length or needed)


def _inputs(source: TorchModel, signature: Signature, names: set[str]) -> list[str]:
    if signature.reads == "text":
        return _text_inputs(source, signature, names)
    main = source.model.main_input_name
    if source.processor is None or getattr(source.config, "num_channels", 3) != 3:
        image = signature.reads == "image"
        sample = image_inputs(source, 1) if image else audio_inputs(source, [1], ())
        lines = [f'inputs = {{"{main}": torch.randn{sample[main].shape}}}  # your prepared input']
        if not image and (
            "attention_mask" in names or (signature.decoder and main == "input_values")
        ):
            lines.append(f'inputs["attention_mask"] = torch.ones_like(inputs["{main}"]).long()')
        return lines
    if signature.reads == "image":
        return [
            'image = Image.radial_gradient("L").convert("RGB")  # or Image.open("photo.jpg")',
            'inputs = processor(images=image, return_tensors="pt")',
        ]
    if "attention_mask" in names & set(source.additions.optional_inputs):
        return [
            "rate, noise = processor.sampling_rate, np.random.default_rng(0)",
            "clips = [noise.normal(0, 0.1, n) for n in (rate, rate // 2)]  # your recordings, mono",
            'inputs = processor(clips, sampling_rate=rate, padding=True, return_tensors="pt")',
        ]
    masked = "attention_mask" in names or (
        signature.decoder and not has_fixed_window(source.processor)
    )
    mask = ", return_attention_mask=True" if masked else ""
    if not masked and not signature.decoder:
        mask = ", return_attention_mask=False"
    return [
        "rate = processor.sampling_rate",
        "audio = np.random.default_rng(0).normal(0, 0.1, rate)  # your recording, mono",
        f'inputs = processor(audio, sampling_rate=rate{mask}, return_tensors="pt")',
    ]


def _text_inputs(source: TorchModel, signature: Signature, names: set[str]) -> list[str]:
    if chat := chat_inputs(source, signature, "pt"):
        return chat
    tokenizer = source.tokenizer
    if tokenizer is None:
        vocabulary = vocabulary_of(
            source, "decoder" if signature.decoder == "causal" else "encoder"
        )
        ids = [int(i) for i in (*vocabulary.prefix, *vocabulary.stream[:5], *vocabulary.suffix)]
        ids = ids[-min(MAX_IDS, signature.max_length or MAX_IDS) :]
        lines = [
            f"ids = torch.tensor([{ids}])  # from your tokenizer",
            'inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}',
        ]
        has_types = False
    else:
        text = TEXTS.get(source.task, TEXT)
        if source.task == "fill-mask" and tokenizer.mask_token is None:
            text = TEXT
        has_types = "token_type_ids" in tokenizer.model_input_names
        unwanted = has_types and "token_type_ids" not in names
        types = ", return_token_type_ids=False" if unwanted else ""
        lines = [f'inputs = tokenizer({text}{types}, return_tensors="pt")']
    if "token_type_ids" in names and not has_types:
        lines.append('inputs["token_type_ids"] = 0 * inputs["input_ids"]')
    if "position_ids" in names:
        lines.append('inputs["position_ids"] = (inputs["attention_mask"].cumsum(-1) - 1).clamp(0)')
    if "decoder_input_ids" in names:
        lines.append('inputs["decoder_input_ids"] = inputs["input_ids"]')
    if "decoder_attention_mask" in names:
        lines.append('inputs["decoder_attention_mask"] = inputs["attention_mask"]')
    if "global_attention_mask" in names:
        lines.append('inputs["global_attention_mask"] = 0 * inputs["attention_mask"]')
    return lines


def _call(
    source: TorchModel, signature: Signature, names: set[str], body: list[str], provider: Provider
) -> list[str]:
    worded = source.tokenizer is not None
    moved = [TO_THE_GPU] if provider == "cuda" else []
    if signature.decoder:
        own = source.model.generation_config
        plain = "".join(
            f", {name}={value}"
            for name, value in PLAIN_SEARCH.items()
            if getattr(own, name, None) not in (None, value)
        )
        return [
            *moved,
            f"tokens = model.generate(**inputs, max_new_tokens={new_tokens(signature)}{plain})",
            printed_text(signature, body) if worded else "print(tokens[0])",
        ]

    passed_on = LOADER_INPUTS | ({"position_ids"} if source.task == "feature-extraction" else set())
    if signature.reads == "audio" and source.task != "feature-extraction":
        passed_on -= {"attention_mask"}
    shown = signature.outputs[-1]
    if optional := sorted(names & set(source.additions.optional_inputs)):
        return [
            f"# Optimum's class would leave out {' and '.join(optional)}, so call its session.",
            "taken = model.session.get_inputs() + model.session.get_overridable_initializers()",
            "feed = {i.name: inputs[i.name].numpy() for i in taken if i.name in inputs}",
            "outputs = dict(zip(model.output_names, model.session.run(None, feed)))",
            f'print(outputs["{shown}"].shape)',
        ]
    if source.sentence_head is not None or _shown_outputs(source) or not names <= passed_on:
        # Optimum's class would drop an input, or the embedding.
        return [
            "feed = {name: inputs[name].numpy() for name in model.input_names}",
            "outputs = dict(zip(model.output_names, model.session.run(None, feed)))",
            f'print(outputs["{shown}"].shape)',
        ]
    if source.task == "fill-mask":
        worded = worded and source.tokenizer.mask_token is not None
    result = WORDED_RESULTS.get(source.task) if worded else None
    return [*moved, "outputs = model(**inputs)", *(result or RESULTS[source.task])]
