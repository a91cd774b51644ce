"""Synthesise the bundled audio clips with espeak-ng, and write them with their prompt file.

Run it from the repository's root. Other bytes make users' references stale, so run it only to
change the clips on purpose. The files are lossless, because decoders of lossy formats differ.
"""

import io
import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from scipy.signal import firwin, resample_poly

DATA = Path("pytest_trtllm/tasks/data")
VOICES = ("en-us", "en-gb-x-rp", "en-us+f3", "en-gb+m3", "en-us+m2")
# Samples are rounded to this many levels on each side of zero, which halves a FLAC file.
LEVELS = 128
# Good resamplers differ most in what they make of the top of a narrow band, and that would raise
# the noise floor. So a clip below Whisper's rate uses only this share of its band, and more levels.
NARROW_BAND, NARROW_LEVELS = 0.7, 8192
WHISTLE_HERTZ = 13_000
PAUSE_SECONDS = 0.4


class Clip(NamedTuple):
    """One clip. A `|` in its text separates sentences, which take turns among the channels."""

    name: str
    text: str
    rate: int = 16_000
    channels: int = 1
    subtype: str = "PCM_16"
    language: str = "en"
    volume: float = 0.7
    silence_before: float = 0.3
    has_whistle: bool = False
    max_new_tokens: int = 20


CLIPS = (
    Clip("ferry.flac", "The ferry leaves at seven in the morning."),
    Clip("garden.flac", "We planted three apple trees in the garden."),
    Clip("yes.wav", "Yes, please."),
    Clip("window.flac", "Could you open the window for a moment?"),
    Clip("numbers.flac", "The total is four hundred and twelve dollars."),
    Clip("quiet.flac", "Please speak quietly in the library.", volume=0.7 / 32),
    Clip("clipped.flac", "Watch out for the red car behind you!", volume=1.6),
    Clip("late.flac", "I am sorry that I called so late.", silence_before=26.0),
    Clip("phone.wav", "Thank you for calling. How can I help?", 8_000),
    Clip("train.flac", "The next train to London is ten minutes late.", 8_000),
    Clip("coffee.flac", "I would like a cup of coffee with milk.", 11_025),
    Clip("weather.flac", "It will be cold and windy tomorrow.", 22_050, subtype="PCM_24"),
    Clip("doctor.flac", "The doctor will see you now.", 24_000),
    Clip("whistle.flac", "Turn left at the second light.", 44_100, has_whistle=True),
    Clip("music.flac", "She plays the piano every day.", 48_000),
    Clip("dialogue.flac", "Where are you going?|I am going to the market.", channels=2),
    Clip("dinner.flac", "Is dinner ready?|In five minutes.", 44_100, channels=2),
    Clip("german.flac", "Guten Morgen, wie geht es Ihnen heute?", language="de"),
    Clip("spanish.flac", "Buenos días, quiero un vaso de agua.", language="es"),
    Clip(
        "river.flac",
        "The river runs through the middle of the town.|In summer, the children swim under the old "
        "bridge.|In winter, the water is too cold, and they play in the park.|"
        "Last year, it was covered with ice for three weeks.",
        max_new_tokens=64,
    ),
    Clip(
        "meeting.flac",
        "Good afternoon, and welcome to the meeting.|We have two things to talk about today.|"
        "First, the new office.|Second, the plan for next year.|Please ask questions at the end.",
        max_new_tokens=64,
    ),
    Clip(
        "kitchen.flac",
        "Put the water on the fire and wait.|Add a little salt, and then the rice.|"
        "After twenty minutes, it is ready to eat.|Serve it with fish, or with green beans.",
        8_000,
        max_new_tokens=64,
    ),
)


def spoken(text, voice, rate):
    """Return a sentence as espeak-ng says it, at this sample rate and with a peak of 1."""
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "160", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    samples, native_rate = soundfile.read(io.BytesIO(wav))
    samples = resample_poly(np.trim_zeros(samples), rate, native_rate)
    return samples / np.abs(samples).max()


def samples_of(clip, number):
    """Return the samples of the clip at this place in CLIPS, as [frames, channels]."""
    parts = [np.zeros((round(clip.silence_before * clip.rate), clip.channels))]
    for turn, sentence in enumerate(clip.text.split("|")):
        channel = turn % clip.channels
        voice = VOICES[(number + channel) % len(VOICES)] if clip.language == "en" else clip.language
        speech = spoken(sentence, voice, clip.rate)
        part = np.zeros((len(speech) + round(PAUSE_SECONDS * clip.rate), clip.channels))
        part[: len(speech), channel] = speech
        parts.append(part)
    samples = np.concatenate(parts)
    if clip.has_whistle:
        # A resampler must filter this out, or it folds down into the speech.
        seconds = np.arange(len(samples))[:, None] / clip.rate
        whistle = np.sin(2 * np.pi * WHISTLE_HERTZ * seconds) * np.hanning(len(samples))[:, None]
        samples = 0.7 * samples + 0.3 * whistle
    levels = LEVELS * 2 ** max(0, -round(np.log2(clip.volume)) - 1)
    if clip.rate < 16_000:
        low_pass = firwin(101, NARROW_BAND, window=("kaiser", 10))
        samples, levels = np.convolve(samples[:, 0], low_pass, "same")[:, None], NARROW_LEVELS
    return (np.round(samples * clip.volume * levels) / levels).clip(-1, 1 - 1 / levels)


def main():
    """Write each clip, and the prompt file that lists them."""
    (DATA / "clips").mkdir(exist_ok=True)
    lines = []
    for number, clip in enumerate(CLIPS):
        samples = (samples_of(clip, number) * 2**15).astype(np.int16)
        soundfile.write(DATA / "clips" / clip.name, samples, clip.rate, clip.subtype)
        row = {
            "audio": f"clips/{clip.name}",
            "language": clip.language,
            "max_new_tokens": clip.max_new_tokens,
        }
        lines.append(json.dumps(row) + "\n")
    (DATA / "clips.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
