"""What a speech model hears of a clip: one channel at its own sample rate, as a mel spectrogram."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from ..core.audio import Sound, decoded
from ..core.errors import ConfigError
from ..core.generation import Request


class LowPass(NamedTuple):
    """A resampler's Kaiser-windowed sinc filter.

    `cutoff` is a share of the lower Nyquist frequency, `half_width` is in samples at the lower
    rate, and `beta` shapes the window.
    """

    cutoff: float
    half_width: int
    beta: float


# About FFmpeg's default, with which Whisper's training data was resampled, and which vLLM uses.
FFMPEG_FILTER = LowPass(0.97, 16, 9.0)
# About soxr's "HQ", which librosa uses. It is as good, so its effect is part of the noise floor.
SOXR_FILTER = LowPass(0.955, 96, 12.0)


def resampled(samples: Any, rate: int, new_rate: int, low_pass: LowPass = FFMPEG_FILTER) -> Any:
    """Return a NumPy array of samples, along its first axis, at another sample rate."""
    from scipy import signal

    if rate == new_rate:
        return samples
    up, down = (each // math.gcd(rate, new_rate) for each in (new_rate, rate))
    stretch = max(up, down)
    # When it raises the rate, FFmpeg keeps the whole band.
    cutoff = 1.0 if low_pass == FFMPEG_FILTER and up > down else low_pass.cutoff
    taps = signal.firwin(
        2 * low_pass.half_width * stretch + 1, cutoff / stretch, window=("kaiser", low_pass.beta)
    )
    return signal.resample_poly(samples, up, down, window=taps).astype(samples.dtype)


class Frontend:
    """Turns clips into the input of a speech model's encoder, as the files in `folder` say.

    Planted faults override `waveform` and `batch`.
    """

    low_pass = FFMPEG_FILTER

    def __init__(self, folder: str) -> None:
        from transformers import AutoFeatureExtractor

        try:
            self.extractor = AutoFeatureExtractor.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"cannot load a feature extractor from {folder}: {error}\nPut the model's "
                "preprocessor_config.json there"
            ) from error

    @property
    def rate(self) -> int:
        """The sample rate that the model was trained on."""
        return int(self.extractor.sampling_rate)

    def waveform(self, sound: Sound) -> Any:
        """Return the mean of the sound's channels, at the model's sample rate."""
        return resampled(sound.samples.mean(axis=1), sound.rate, self.rate, self.low_pass)

    def batch(self, requests: Sequence[Request]) -> Any:
        """Return the log-mel spectrograms of the requests' clips, as [rows, bins, frames].

        A request without a clip, such as the oracle sends to check itself, stands for silence.
        """
        import torch

        # Some releases of transformers let a batch's loudest clip set the level of all.
        spectrograms = [
            self.extractor(self._heard(request), sampling_rate=self.rate, return_tensors="pt")
            for request in requests
        ]
        return torch.cat([spectrogram.input_features for spectrogram in spectrograms])

    def _heard(self, request: Request) -> Any:
        """Return the waveform of the request's clip. One that the model would cut is refused."""
        if not request.audio:
            return np.zeros(self.rate, np.float32)
        [clip] = request.audio
        sound, seconds = decoded(clip), self.extractor.chunk_length
        if len(sound.samples) > seconds * sound.rate:
            raise ConfigError(
                f"{clip.name} is longer than the {seconds} seconds that this model hears; cut it"
            )
        return self.waveform(sound)

    def needs_resampling(self, request: Request) -> bool:
        """Return whether the request has a clip at another sample rate than the model's."""
        return any(decoded(clip).rate != self.rate for clip in request.audio)

    @contextmanager
    def other_rounding(self) -> Iterator[None]:
        """Within the block, resample with another good filter, as a healthy engine may."""
        with patch.object(self, "low_pass", SOXR_FILTER):
            yield
