"""Decoding an audio file within a limit on its duration, and the prompt that transcribes it.

Both pytest's process and the workers need this, so soundfile is imported only when it is used.
"""

from __future__ import annotations

import io
import re
from functools import lru_cache
from typing import Any, NamedTuple

from . import input_limits
from .errors import ConfigError
from .media import Media

START_OF_TRANSCRIPT = "<|startoftranscript|>"
# The last token of a prompt either begins the first timed segment, or switches timestamps off.
FIRST_TIMESTAMP, NO_TIMESTAMPS = "<|0.00|>", "<|notimestamps|>"
_LANGUAGE = re.compile(r"[a-z]{2,3}")
# A program that streams a WAV file cannot know its size, and states one from here up.
_STREAMED_WAV_BYTES = 0x7FFF_0000


class Sound(NamedTuple):
    """A decoded clip: float32 `samples` as a NumPy array of [frames, channels], and their rate."""

    samples: Any
    rate: int


def transcription_prompt(language: Any = "en") -> str:
    """Return the decoder prompt by which Whisper transcribes this language, with timestamps.

    Only with timestamps does a server's transcription route return token ids and logprobs.
    """
    if not isinstance(language, str) or not _LANGUAGE.fullmatch(language):
        raise ConfigError(f"language is {language!r:.40}; give a code such as en or de")
    return f"{START_OF_TRANSCRIPT}<|{language}|><|transcribe|>{FIRST_TIMESTAMP}"


def decoded(file: Media) -> Sound:
    """Return the clip's samples as the file stores them, at its own rate and with all channels.

    A damaged file is a ConfigError. So is a long one, of which no more than the limit is decoded.
    """
    import numpy as np
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(file.data)) as reader:
            rate, stated_frames = reader.samplerate, reader.frames
            _check_format(file, rate, reader.channels)
            most_frames = input_limits.AUDIO_SECONDS * rate
            samples = reader.read(most_frames + 1, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise _damaged(file, str(getattr(error, "error_string", error))) from None
    if len(samples) > most_frames:
        raise ConfigError(
            f"{file.name} is longer than {input_limits.AUDIO_SECONDS} seconds, which is all that "
            "Whisper hears at once; cut it into shorter clips"
        )
    if _is_cut_off(file, len(samples), stated_frames):
        raise _damaged(file, "it ends before its header says")
    if not len(samples) or not np.isfinite(samples).all():
        raise _damaged(file, "it has no samples, or some that are not numbers")
    return Sound(samples, rate)


@lru_cache(maxsize=64)
def check_clip(file: Media) -> None:
    """Raise a ConfigError if the clip is damaged or too long. A success is cached."""
    decoded(file)


def _check_format(file: Media, rate: int, channels: int) -> None:
    """Raise a ConfigError for a sample rate or a number of channels beyond the limits."""
    lowest, highest = input_limits.SAMPLE_RATES
    if not lowest <= rate <= highest or channels > input_limits.CHANNELS:
        raise ConfigError(
            f"{file.name} has {channels} channels at {rate:,} Hz; convert it to at most "
            f"{input_limits.CHANNELS} channels at {lowest:,} to {highest:,} Hz"
        )


def _is_cut_off(file: Media, frames: int, stated_frames: int) -> bool:
    """Return whether the file is shorter than its header says, which decoders pass over."""
    if file.mime_type == "audio/wav":
        return len(file.data) < int.from_bytes(file.data[4:8], "little") < _STREAMED_WAV_BYTES
    # An MP3 file's length is only an estimate.
    return file.mime_type != "audio/mpeg" and frames < stated_frames


def _damaged(file: Media, reason: str) -> ConfigError:
    """Return the error for a clip that cannot be decoded, for this reason."""
    return ConfigError(
        f"{file.name} is a damaged audio file ({reason.rstrip('.'):.200}); copy it again, or leave "
        "it out"
    )
