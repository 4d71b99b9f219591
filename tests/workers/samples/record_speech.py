"""Run this file to make the built-in clips again. It needs espeak-ng."""

import io
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr

FOLDER = Path(__file__).parents[3] / "workers/onnxkiln_workers/samples/data/speech"
RATE = 16_000
VOICES = ("en-us", "en-us+f3", "en-us+m2", "en-us+f2", "en-us+m7", "en-us+f5")
SENTENCES = """\
The train to the coast leaves at half past nine from platform four.
Please turn off the kitchen lights.
I really enjoyed the film, although the ending was a little too long.
What will the weather be like tomorrow morning?
Yes.
Heavy rain has closed three roads in the north of the country.
Add two eggs and a cup of milk, and stir until the mixture is smooth.
My number is five, eight, two, one, seven, zero.
She opened the door and found that the garden was full of snow.
Could you tell me how to get to the nearest hospital?
The company sold more cars this year than ever before.
Stop the music.
Water boils at a lower temperature on top of a mountain.
We are sorry for the delay, and we thank you for your patience.
The food was cold and the service was terrible.
Remind me to call my brother on Thursday evening.
A young fox jumped over the wall and ran into the woods.
How many people live in this city?
The children played outside until it was too dark to see the ball.
Go left, then right.
Scientists have found a new kind of fish at the bottom of the ocean.
I would like to book a table for six people, please.
Nobody knew where the old man had hidden the key.
Good morning, everyone, and welcome to the first lesson of the year.
""".splitlines()


def record(index, sentence):
    random = np.random.default_rng(index)
    voice, speed, pitch = VOICES[index % len(VOICES)], *random.integers((125, 40), (150, 60))
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", str(speed), "-p", str(pitch), sentence]
    sound, rate = soundfile.read(io.BytesIO(subprocess.check_output(command)))
    sound = np.pad(soxr.resample(sound, rate, RATE), (RATE // 5, 0))
    # No microphone records perfect silence, or always at one level.
    sound = random.uniform(0.3, 0.9) * sound + random.normal(0, 0.001, len(sound))
    soundfile.write(FOLDER / f"{index:02}.ogg", sound, RATE, "OPUS", compression_level=0.91)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for numbered in enumerate(SENTENCES):
        record(*numbered)
