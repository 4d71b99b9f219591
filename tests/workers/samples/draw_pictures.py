"""Run this file to draw the built-in images again: scenes, shapes, patterns and writing.

They have what decides a layer's range in a photograph (edges, texture at every scale, shade and
blur), but little that a classifier knows.
"""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from onnxkiln_workers.samples.value import NamedFile

FOLDER = Path(__file__).parents[3] / "workers/onnxkiln_workers/samples/data/images"
COUNT = 96
_SIZES = ((256, 256), (320, 240), (240, 320), (384, 216), (224, 224))
_WORDS = "OPEN Exit market 42 Platform SALE north 7:15 Total bread STOP 2,50 Room river".split()


def pictures() -> Iterator[NamedFile]:
    painters = (_landscape, _still_life, _town, _pattern, _leaves, _marble, _face, _writing)
    for index in range(COUNT):
        random = np.random.default_rng(index)
        painter = painters[sum(divmod(index, len(painters))) % len(painters)]  # No fixed stride.
        picture = _photographed(random, painter(random, *_SIZES[index % len(_SIZES)]))
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=90)
        yield f"{index:02}{painter.__name__}.jpg", file.getvalue()


def _landscape(random: Generator, width: int, height: int) -> Image.Image:
    depth = np.linspace(0, 1, height)[:, None]
    sky = _blend(_near(random, 70, 120, 210), _near(random, 230, 200, 170), depth + np.zeros(width))
    picture = _blend(sky, (250, 250, 250), 4 * _noise(random, width, height) - 2.1)
    for distance in np.sort(random.uniform(0.3, 0.9, 4)):
        ridge = distance + 0.5 * (_noise(random, width, 1) - 0.5)
        ground = _near(random, 80, 120, 70) * (0.5 + _noise(random, width, height, 0.8))[..., None]
        picture = _blend(picture, _blend(sky, ground, distance + 0.2), depth > ridge)
    return _image(picture)


def _still_life(random: Generator, width: int, height: int) -> Image.Image:
    y, x = np.mgrid[:height, :width]
    table = y > height * random.uniform(0.4, 0.7)
    picture = _blend(_colour(random), np.asarray(_marble(random, width, height)), table)
    for row in np.sort(random.uniform(0.45, 0.8, random.integers(1, 6))) * height:
        radius = random.uniform(0.1, 0.28) * height
        u, v = (x - random.uniform(0.15, 0.85) * width) / radius, (y - row) / radius
        picture = _blend(picture, (0, 0, 0), 0.7 * np.exp(-((u - 0.3) ** 2) - 9 * (v - 0.9) ** 2))
        light = np.hypot(u + 0.35, v + 0.4)
        ball = _blend(_blend(_colour(random), (0, 0, 0), light / 2), (255,) * 3, 1 - 4 * light)
        picture = _blend(picture, ball, radius * (1 - np.hypot(u, v)))
    return _image(picture)


def _town(random: Generator, width: int, height: int) -> Image.Image:
    picture = _landscape(random, width, height)
    draw = ImageDraw.Draw(picture)
    for top in np.sort(random.integers(height // 8, height * 3 // 4, 9)):
        left, wide, step = random.integers((-20, 30, 8), (width, 90, 18))
        draw.rectangle((left, top, left + wide, height), _ink(_near(random, 140, 125, 115)))
        for x in range(left + 4, left + wide - step // 2, step):
            for y in range(top + 5, height, step + 4):
                glass = (250, 220, 130) if random.random() < 0.3 else (35, 45, 60)
                draw.rectangle((x, y, x + step // 2, y + step // 2 + 2), glass)
    return picture


def _pattern(random: Generator, width: int, height: int) -> Image.Image:
    y, x = np.mgrid[:height, :width] / random.uniform(1.5, 9)
    angle = random.uniform(0, np.pi)
    u = x * np.cos(angle) + y * np.sin(angle) + random.uniform(0, 9) * _noise(random, width, height)
    v = y * np.cos(angle) - x * np.sin(angle)
    stripes, checks, dots = np.sin(u), np.sin(u) * np.sin(v), np.sin(u) + np.sin(v) - 1
    rings = np.sin(np.hypot(x - x.mean(), y - y.mean()))
    wave = (stripes, checks, dots, rings)[random.integers(4)]
    return _image(_blend(_colour(random), _colour(random), 0.5 + random.uniform(1, 6) * wave))


def _leaves(random: Generator, width: int, height: int) -> Image.Image:
    """Shapes that hide each other, many small and few large, as things in a photograph do."""
    palette = [_colour(random) for _ in range(4)]
    picture = Image.new("RGB", (width, height), _ink(palette[0]))
    draw = ImageDraw.Draw(picture)
    for radius in np.minimum(5 + 9 * random.pareto(1.6, 400), height / 3):
        centre = (random.uniform(0, width), random.uniform(0, height), float(radius))
        corners, turn = int(random.choice([3, 4, 6, 24])), random.uniform(0, 360)
        fill = _ink(_near(random, *palette[random.integers(4)]))
        draw.regular_polygon(centre, corners, turn, fill)
    return picture


def _marble(random: Generator, width: int, height: int) -> Image.Image:
    field = _noise(random, width, height, random.uniform(0.45, 0.85))
    veins = np.sin(random.uniform(8, 50) * field)
    return _image(_blend(_colour(random), _colour(random), 0.5 + 0.5 * veins))


def _face(random: Generator, width: int, height: int) -> Image.Image:
    picture = _leaves(random, width, height).filter(ImageFilter.GaussianBlur(6))
    draw = ImageDraw.Draw(picture)
    x, y, unit = random.uniform((0.35 * width, 0.4 * height, 40), (0.65 * width, 0.5 * height, 70))
    skin = np.array([240, 195, 165]) * random.uniform(0.35, 1.05)

    def oval(across: float, down: float, wide: float, tall: float, colour: np.ndarray) -> None:
        box = np.array([across - wide, down - tall, across + wide, down + tall])
        draw.ellipse((box * unit + (x, y, x, y)).tolist(), _ink(colour))

    oval(0, 2.6, 1.9, 1.7, _colour(random))
    oval(0, -0.25, 0.95, 1.05, _near(random, 70, 50, 35))
    oval(0, 0.1, 0.8, 1, skin)
    for side in (-0.32, 0.32):
        oval(side, -0.1, 0.17, 0.09, np.full(3, 240))
        oval(side, -0.1, 0.07, 0.08, np.full(3, 30))
    oval(0, 0.25, 0.1, 0.15, 0.85 * skin)
    oval(0, 0.62, 0.27, random.uniform(0.04, 0.14), skin * (0.8, 0.45, 0.5))
    return picture


def _writing(random: Generator, width: int, height: int) -> Image.Image:
    picture = Image.new("RGB", (width, height), _ink(_near(random, 225, 225, 215)))
    size = int(random.integers(10, 48))
    lines = (" ".join(random.choice(_WORDS, 12)) for _ in range(height // size))
    font, ink = ImageFont.load_default(size), _ink(_colour(random) / 3)
    ImageDraw.Draw(picture).text((12, 8), "\n".join(lines), ink, font)
    return picture.rotate(random.normal(0, 8), Image.Resampling.BICUBIC, fillcolor=(90, 70, 50))


def _photographed(random: Generator, picture: Image.Image) -> Image.Image:
    """Blurred, unevenly lit and grainy."""
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1))))
    light = random.uniform(0.3, 0.8) + _noise(random, *picture.size, 0.4)[..., None] * 0.8
    return _image(pixels * light + random.normal(0, random.uniform(1, 6), pixels.shape))


def _noise(random: Generator, width: int, height: int, roughness: float = 0.55) -> np.ndarray:
    """Around 0.5, with detail at every scale, as clouds have."""
    weights = roughness ** np.arange(6)
    total = np.zeros((height, width))
    for octave, weight in enumerate(weights / weights.sum()):
        cells = 3 << octave
        coarse = Image.fromarray(random.random((min(cells, height), cells), np.float32))
        total += weight * np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return total


def _blend(below: ArrayLike, above: ArrayLike, cover: ArrayLike) -> np.ndarray:
    share = np.clip(np.asarray(cover, float), 0, 1)[..., None]
    return (1 - share) * np.asarray(below) + share * np.asarray(above)


def _colour(random: Generator) -> np.ndarray:
    return random.uniform(30, 225) + random.normal(0, 45, 3)


def _near(random: Generator, *colour: float) -> np.ndarray:
    return np.array(colour) + random.normal(0, 20) + random.normal(0, 14, 3)


def _ink(colour: np.ndarray) -> tuple[int, ...]:
    return tuple(int(level) for level in colour.clip(0, 255))


def _image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, content in pictures():
        (FOLDER / name).write_bytes(content)
