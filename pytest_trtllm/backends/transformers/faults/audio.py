"""Faults of a speech model: in its preprocessing, its encoder and its cross-attention.

A class is mixed into the engine's frontend, and a function damages the engine.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers.audio_utils import mel_filter_bank

from ....core.audio import Sound
from ....core.errors import Unsupported
from ....core.generation import Request
from ...speech import Frontend
from .. import anatomy
from ..engine import Engine
from .targets import layer_at

_KEPT_SECONDS = 20
# Whisper's spectrogram has a range of 8 decades, which its scaling by a quarter makes this.
_DYNAMIC_RANGE = 2.0


class _WrongSampleRate(Frontend):
    """A fault in which every clip is taken to have the model's sample rate."""

    def waveform(self, sound: Sound) -> Any:
        """Return the mean of the channels, without resampling."""
        return super().waveform(sound._replace(rate=self.rate))


class _Aliasing(Frontend):
    """A fault in which clips are resampled by interpolation, with no low-pass filter."""

    def waveform(self, sound: Sound) -> Any:
        """Return the mean of the channels, linearly interpolated at the model's sample rate."""
        frames = np.arange(len(sound.samples))
        instants = np.arange(0, len(frames), sound.rate / self.rate)
        return np.interp(instants, frames, sound.samples.mean(axis=1)).astype(np.float32)


class _DroppedChannel(Frontend):
    """A fault in which only the first channel is heard."""

    def waveform(self, sound: Sound) -> Any:
        """Return the first channel at the model's sample rate."""
        return super().waveform(sound._replace(samples=sound.samples[:, :1]))


class _CutAudio(Frontend):
    """A fault in which a buffer is too short for the model's whole window."""

    def waveform(self, sound: Sound) -> Any:
        """Return only the clip's first 20 seconds."""
        return super().waveform(sound)[: _KEPT_SECONDS * self.rate]


class _SwappedClips(Frontend):
    """A fault in which the first two requests of a batch get each other's clips."""

    def batch(self, requests: Sequence[Request]) -> Any:
        """Return the spectrograms with the first two exchanged."""
        return super().batch([*reversed(requests[:2]), *requests[2:]])


class _StaleAudioCache(Frontend):
    """A fault in which a cache of spectrograms is keyed by the prompt's text alone."""

    def batch(self, requests: Sequence[Request]) -> Any:
        """Return the spectrogram of the first request that had each prompt."""
        first_requests = vars(self).setdefault("_first_requests", {})
        return super().batch([first_requests.setdefault(each.prompt, each) for each in requests])


class _BatchWideMaximum(Frontend):
    """A fault in which the loudest clip of a batch sets the lowest level for all of them."""

    def batch(self, requests: Sequence[Request]) -> Any:
        """Return the spectrograms, all raised to one lowest level."""
        features = super().batch(requests)
        return features.clamp(min=float(features.max()) - _DYNAMIC_RANGE)


def _set_mel_filters(engine: Engine, norm: str | None, scale: str) -> None:
    """Replace the engine's mel filters by those with this normalisation and frequency scale."""
    extractor = engine.tokenizer.speech.extractor
    rate = extractor.sampling_rate
    bins, filters = extractor.mel_filters.shape
    extractor.mel_filters = mel_filter_bank(bins, filters, 0.0, rate / 2, rate, norm, scale)


def _encoder_layer(engine: Engine) -> Any:
    """Return the middle layer of the encoder."""
    layers = engine.model.get_encoder().layers
    return layers[len(layers) // 2]


def _scaled_encoder_matrix(engine: Engine) -> None:
    """Make the last matrix of one encoder layer 25% too large, as a wrong scale would."""
    for tensor in anatomy.linears(_encoder_layer(engine))[-1].parameters():
        tensor.data.mul_(1.25)


def _lose_first_head(engine: Engine, projection: Any) -> None:
    """Zero the first head's columns of an attention's output projection."""
    weight = anatomy.matrix(projection)
    weight[:, : weight.shape[1] // engine.model.config.num_attention_heads] = 0


# By the name that the option `fault` takes.
FAULTS: dict[str, Any] = {
    "wrong-sample-rate": _WrongSampleRate,
    "aliasing": _Aliasing,
    "dropped-channel": _DroppedChannel,
    "cut-audio": _CutAudio,
    "swapped-clips": _SwappedClips,
    "stale-audio-cache": _StaleAudioCache,
    "batch-wide-maximum": _BatchWideMaximum,
    "other-mel-normalisation": lambda engine: _set_mel_filters(engine, None, "slaney"),
    "other-mel-scale": lambda engine: _set_mel_filters(engine, "slaney", "htk"),
    "scaled-encoder-matrix": _scaled_encoder_matrix,
    "lost-encoder-head": lambda engine: _lose_first_head(
        engine, anatomy.attention_outputs(_encoder_layer(engine))[0]
    ),
    "lost-cross-attention-head": lambda engine: _lose_first_head(
        engine, anatomy.attention_outputs(layer_at(engine.model, 0.5))[1]
    ),
}


def plant(name: str, engine: Engine) -> None:
    """Damage the engine, for good, with the fault of this name."""
    if not engine.takes_audio:
        raise Unsupported("this fault needs a speech model")
    fault = FAULTS[name]
    if isinstance(fault, type):
        engine.tokenizer.speech.__class__ = fault
    else:
        fault(engine)
