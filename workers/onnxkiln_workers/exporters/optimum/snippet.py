"""The model card's usage snippet. It is run before it is printed, and holds no text of the model's.

Every snippet leaves `model`, and all but the barest leave `inputs` and either `outputs` or
`tokens`, which the verify stage compares with PyTorch's.
"""

import json
from dataclasses import replace

from optimum.utils import is_transformers_version

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.inputs.media import audio_inputs, has_fixed_window, image_inputs
from onnxkiln_workers.exporters.inputs.signature import SOURCES, Form, accepts, form_of
from onnxkiln_workers.exporters.inputs.source_model import Subject
from onnxkiln_workers.exporters.inputs.text import token_ids, vocabulary_of
from onnxkiln_workers.exporters.optimum.dummy_inputs import onnx_config_of
from onnxkiln_workers.exporters.optimum.loader_cache import guesses_the_cache_right

NEW_TOKENS = 12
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
# One repeatable sequence of tokens, whatever the generation config asks for. Some of its searches
# would make transformers ask to download code.
PLAIN_SEARCH = {
    "do_sample": False,
    "num_return_sequences": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "penalty_alpha": None,
    "return_dict_in_generate": False,
}
# The most tokens in a snippet's own list of ids.
MAX_IDS = 8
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
# Without this, Optimum's class raises, and PyTorch silently attends to the padding.
MASK_REPAIR = [
    "# transformers 4.49 forgets the encoder's mask while generating; from 4.50, leave this out.",
    "prepare = model.prepare_inputs_for_generation",
    "model.prepare_inputs_for_generation = lambda *args, **kwargs: (",
    '    prepare(*args, **kwargs) | {"attention_mask": kwargs.get("attention_mask")}',
    ")",
]


def needs_mask_repair(form: Form) -> bool:
    reads_mask = form.decoder == "cross" and form.source == "text"
    return reads_mask and is_transformers_version("<", "4.50")


def usage_form(subject: Subject) -> Form:
    """What the snippet feeds the model, which may be more than the parity cases do."""
    form, model = form_of(subject), subject.model
    source = SOURCES.get(model.main_input_name)
    if (
        subject.processor is None
        or not source
        or source != SHOWN_WITH_A_PROCESSOR.get(subject.task)
    ):
        return form
    if subject.task == "image-to-text":
        settings = model.generation_config
        # Without a first token, `generate` needs a prompt that only the model's authors know.
        if not form.decoder or settings.decoder_start_token_id is None:
            return form
    return replace(form, source=source, outputs=("logits",))


def loader_can_bind(subject: Subject) -> bool:
    """With IO binding, its default on CUDA, Optimum's loader must know each output's size ahead."""
    form = usage_form(subject)
    if not form.decoder:
        return not (form.source == "image" and subject.task == "feature-extraction")
    # It gives an encoder-decoder's logits a row for every token.
    is_cut_short = subject.last_logits and form.decoder == "cross"
    return not is_cut_short and guesses_the_cache_right(subject)


def usage_snippet(subject: Subject, provider: Provider = "cpu", folder: str = ".") -> str:
    form = usage_form(subject)
    if form.source == "text" and not _text_fits(subject, form):
        subject = replace(subject, tokenizer=None)
    place = f"folder = {json.dumps(folder, ensure_ascii=False)}  # the artifact"
    if form.source == "dummy":
        return _bare_sessions(place, provider)
    declared = () if form.decoder else onnx_config_of(subject).inputs
    # Optimum declares a decoder's inputs also for an encoder that was saved without its decoder.
    names = {name for name in declared if accepts(subject.model, name)}
    loader = LOADERS[subject.task]
    if form.source == "audio" and form.decoder:
        loader = "ORTModelForSpeechSeq2Seq"
    on = ', provider="CUDAExecutionProvider"' if provider == "cuda" else ""
    if on and not loader_can_bind(subject):
        on += ", use_io_binding=False"
    setup = [place, f"model = {loader}.from_pretrained(folder{on})"]
    classes = []
    worded = form.source == "text" or form.decoder or subject.task in WORDED_RESULTS
    if worded and subject.tokenizer is not None:
        classes.append("AutoTokenizer")
        setup.append("tokenizer = AutoTokenizer.from_pretrained(folder)")
    if subject.processor is not None and form.source != "text":
        classes.append("AutoImageProcessor" if form.source == "image" else "AutoFeatureExtractor")
        setup.append(f"processor = {classes[-1]}.from_pretrained(folder)")

    if needs_mask_repair(form):
        setup += MASK_REPAIR

    body = _inputs(subject, form, names)
    if provider == "cuda" and form.decoder:
        body.append('inputs = {name: value.to("cuda") for name, value in inputs.items()}')
    body += _call(subject, form, names)
    code = "\n".join(body)
    imports = [
        *(["import numpy as np"] if "np." in code else []),
        *(["import torch"] if "torch." in code else []),
        f"from optimum.onnxruntime import {loader}",
        *(["from PIL import Image"] if "Image." in code else []),
        *([f"from transformers import {', '.join(sorted(classes))}"] if classes else []),
    ]
    return "\n\n".join("\n".join(lines) for lines in (imports, setup, body)) + "\n"


def _text_fits(subject: Subject, form: Form) -> bool:
    """Whether the tokenizer turns the snippet's sentence into ids that the model can take."""
    causal = form.decoder == "causal"
    ids = token_ids(subject, "decoder" if causal else "encoder", TEXTS.get(subject.task, TEXT))
    needed = len(ids) + (_new_tokens(form) if causal else 0)
    return bool(ids) and needed <= (form.max_length or needed)


def _new_tokens(form: Form) -> int:
    if form.max_decoder_length is None:
        return NEW_TOKENS
    return max(1, min(NEW_TOKENS, form.max_decoder_length - MAX_IDS))


def _inputs(subject: Subject, form: Form, names: set[str]) -> list[str]:
    if form.source == "text":
        return _text_inputs(subject, form, names)
    main = subject.model.main_input_name
    if subject.processor is None or getattr(subject.config, "num_channels", 3) != 3:
        image = form.source == "image"
        sample = image_inputs(subject, 1) if image else audio_inputs(subject, [1], ())
        lines = [f'inputs = {{"{main}": torch.randn{sample[main].shape}}}  # your prepared input']
        if not image and ("attention_mask" in names or (form.decoder and main == "input_values")):
            lines.append(f'inputs["attention_mask"] = torch.ones_like(inputs["{main}"]).long()')
        return lines
    if form.source == "image":
        return [
            'image = Image.radial_gradient("L").convert("RGB")  # or Image.open("photo.jpg")',
            'inputs = processor(images=image, return_tensors="pt")',
        ]
    masked = "attention_mask" in names or (form.decoder and not has_fixed_window(subject.processor))
    mask = ", return_attention_mask=True" if masked else ""
    if not masked and not form.decoder:
        mask = ", return_attention_mask=False"
    return [
        "rate = processor.sampling_rate",
        "audio = np.random.default_rng(0).normal(0, 0.1, rate)  # your recording, mono",
        f'inputs = processor(audio, sampling_rate=rate{mask}, return_tensors="pt")',
    ]


def _text_inputs(subject: Subject, form: Form, names: set[str]) -> list[str]:
    tokenizer = subject.tokenizer
    if tokenizer is None:
        vocabulary = vocabulary_of(subject, "decoder" if form.decoder == "causal" else "encoder")
        ids = [int(i) for i in (*vocabulary.prefix, *vocabulary.stream[:5], *vocabulary.suffix)]
        ids = ids[-min(MAX_IDS, form.max_length or MAX_IDS) :]
        lines = [
            f"ids = torch.tensor([{ids}])  # from your tokenizer",
            'inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}',
        ]
        has_types = False
    else:
        text = TEXTS.get(subject.task, TEXT)
        if subject.task == "fill-mask" and tokenizer.mask_token is None:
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


def _call(subject: Subject, form: Form, names: set[str]) -> list[str]:
    worded = subject.tokenizer is not None
    if form.decoder:
        shown = "tokenizer.decode(tokens[0], skip_special_tokens=True)" if worded else "tokens[0]"
        own = subject.model.generation_config
        plain = "".join(
            f", {name}={value}"
            for name, value in PLAIN_SEARCH.items()
            if getattr(own, name, None) not in (None, value)
        )
        return [
            f"tokens = model.generate(**inputs, max_new_tokens={_new_tokens(form)}{plain})",
            f"print({shown})",
        ]

    passed_on = LOADER_INPUTS | (
        {"position_ids"} if subject.task == "feature-extraction" else set()
    )
    if form.source == "audio" and subject.task != "feature-extraction":
        passed_on -= {"attention_mask"}
    if subject.sentence_head is not None or not names <= passed_on:
        # Optimum's class would drop an input, or the sentence embedding.
        shown = form.outputs[-1]
        return [
            "feed = {name: inputs[name].numpy() for name in model.input_names}",
            "outputs = dict(zip(model.output_names, model.session.run(None, feed)))",
            f'print(outputs["{shown}"].shape)',
        ]
    if subject.task == "fill-mask":
        worded = worded and subject.tokenizer.mask_token is not None  # type: ignore[union-attr]
    result = WORDED_RESULTS.get(subject.task) if worded else None
    return ["outputs = model(**inputs)", *(result or RESULTS[subject.task])]


def _bare_sessions(place: str, provider: Provider) -> str:
    name = "CUDAExecutionProvider" if provider == "cuda" else "CPUExecutionProvider"
    if provider == "cuda":
        place = f"onnxruntime.preload_dlls()  # CUDA and cuDNN, if pip installed them\n{place}"
    return f"""from pathlib import Path

import onnxruntime

{place}
for path in sorted(Path(folder).glob("*.onnx")):
    model = onnxruntime.InferenceSession(path, providers=["{name}"])
    print(path.name, {{item.name: item.shape for item in model.get_inputs()}})
# Then: model.run(None, {{name: array, ...}})
"""
