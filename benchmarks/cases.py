"""Make the inputs on which accuracy is judged: `cases ROW_NUMBER PROVIDER PLAIN`.

No calibration sees them. They are made once for each model, so every contender reads the same.

- A language model wrote texts.txt. One label of its 385 is 0.26%, so two or three mean little.
- A decoder reads each text whole and alone. So little context leaves its likeliest tokens close.
- BART's source has every fifth token masked, and T5 translates every third text into German.
- Whisper hears clean synthetic speech; real recordings are harder.
- The images are 16 crops of each of 8 photos from scikit-image and scikit-learn. Crops of one
  photo are alike, and some show no ImageNet class, so read the labels beside KL.
"""

import pickle
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.engines import WHISPER_PROMPT, Feed
from benchmarks.table import ROWS, T5, Model

BATCH = 8  # for encoders, whose dynamic scales depend on a row's neighbours
# BART would copy a whole text with near certainty, at any precision; filling gaps is its real task.
MASK_EVERY = 5
TRANSLATE_EVERY = 3
CLIPS, VOICE = 6, "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHOTOS = {
    "skimage.data": (
        "astronaut.png camera.png chelsea.png coffee.png motorcycle_left.png rocket.jpg"
    ),
    "sklearn.datasets.images": "china.jpg flower.jpg",
}
CROPS = 16


def packages_for(model: Model) -> tuple[str, ...]:
    if model.hears:
        return ("piper-tts==1.8.0",)
    return ("scikit-image==0.26.0",) if model.sees else ()


def path(plain: Path) -> Path:
    return plain.with_name("cases.pickle")


def read(plain: Path) -> list[Feed]:
    return pickle.loads(path(plain).read_bytes())


def texts() -> list[str]:
    return Path(__file__).with_name("texts.txt").read_text().splitlines()


def tokenizer_of(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    return tokenizer


def make(model: Model, plain: Path) -> Iterator[Feed]:
    if model.sees:
        return _crops(plain)
    tokenizer = tokenizer_of(plain)
    if model.hears:
        return _clips(plain, tokenizer)
    if model is T5:
        return _translations(plain, tokenizer)
    rows = [tokenizer.encode(text).ids for text in texts()]
    if model.has_two_stacks:
        return (_with_gaps(ids, tokenizer.token_to_id("<mask>")) for ids in rows)
    if model.is_decoder:  # By length, for an engine that must read them in batches.
        return (_padded([ids]) for ids in sorted(rows, key=len))
    return (_padded(rows[start : start + BATCH]) for start in range(0, len(rows), BATCH))


def _padded(rows: list[list[int]]) -> Feed:
    lengths = np.array([len(ids) for ids in rows])
    return {
        "input_ids": np.array([ids + [0] * (lengths.max() - len(ids)) for ids in rows]),
        "attention_mask": (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64),
    }


def _with_gaps(ids: list[int], mask_token: int) -> Feed:
    case = _padded([ids])
    case["input_ids"][:, MASK_EVERY - 1 : -1 : MASK_EVERY] = mask_token
    # The decoder starts from the token that ends a text.
    return case | {"decoder_input_ids": np.roll([ids], 1)}


def _translations(plain: Path, tokenizer: Tokenizer) -> Iterator[Feed]:
    """The decoder is fed the plain export's own translation, up to its end token."""
    from onnxkiln_workers.exporters.generation.onnx_generation import load

    prompts = [f"translate English to German: {text}" for text in texts()[::TRANSLATE_EVERY]]
    rows = [tokenizer.encode(prompt).ids for prompt in prompts]
    answers = load(plain).generate(**_padded(rows), max_new_tokens=32)
    for ids, answer in zip(rows, answers, strict=True):
        ended = (answer == tokenizer.token_to_id("</s>")).cumsum() > 0
        yield _padded([ids]) | {"decoder_input_ids": answer[None, ~ended]}


def _clips(plain: Path, tokenizer: Tokenizer) -> Iterator[Feed]:
    """Texts in a synthetic voice that the built-in samples do not have, and their tokens."""
    import soxr
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig
    from transformers import WhisperFeatureExtractor

    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json"))
    )
    extract = WhisperFeatureExtractor.from_pretrained(plain)
    rate, no_noise = extract.sampling_rate, SynthesisConfig(noise_scale=0, noise_w_scale=0)
    said, sound, clips = "", np.zeros(0, np.float32), 0
    for text in texts():
        parts = [part.audio_float_array for part in voice.synthesize(text, no_noise)]
        more = soxr.resample(np.concatenate(parts), voice.config.sample_rate, rate)
        if len(sound) + len(more) > extract.n_samples:  # The window is full.
            ids = tokenizer.encode("".join(WHISPER_PROMPT) + said, add_special_tokens=False).ids
            features = extract(sound, sampling_rate=rate, return_tensors="np")["input_features"]
            yield {"input_features": features.copy(), "decoder_input_ids": np.array([ids])}
            said, sound, clips = "", sound[:0], clips + 1
            if clips == CLIPS:
                return
        said, sound = f"{said} {text}", np.concatenate([sound, more])


def _crops(plain: Path) -> Iterator[Feed]:
    """Squares of half to all of a photo's shorter side."""
    from PIL import Image
    from transformers import AutoImageProcessor

    process, random = AutoImageProcessor.from_pretrained(plain), np.random.default_rng(0)
    for package, names in PHOTOS.items():
        for name in names.split():
            photo = Image.open(files(package) / name).convert("RGB")
            for _ in range(CROPS):
                side = int(random.uniform(0.5, 1) * min(photo.size))
                left, top = (int(random.integers(size - side + 1)) for size in photo.size)
                crop = photo.crop((left, top, left + side, top + side))
                yield dict(process(crop, return_tensors="np"))


def main() -> None:
    number, _, plain = sys.argv[1:]
    made = list(make(ROWS[int(number)].model, Path(plain)))
    path(Path(plain)).write_bytes(pickle.dumps(made))


if __name__ == "__main__":
    main()
