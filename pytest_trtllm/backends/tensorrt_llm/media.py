"""Giving TensorRT-LLM's LLM API a request's images or audio, as `multi_modal_data`.

Files are handed over by their paths, so that the library's own decoding is under test.
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.audio import decoded, transcription_prompt
from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.generation import Request
from ...core.media import Media
from ..tokenizer import Tokenizer
from . import release

# Every Whisper reads this many encoder positions, whatever the clip's length, at this sample rate.
ENCODER_POSITIONS, _SAMPLE_RATE = 1500, 16_000


def features(deployment: Deployment) -> set[str]:
    """Return the features of requests with files that the deployment has. No prefix goes with any.

    The library expands a prompt's text itself, so no token ids can be added to it.
    """
    if deployment.shape.takes_audio:
        return {"audio"}
    is_loadable = deployment.shape.takes_images and deployment.spec.flow == "pytorch"
    return {"images"} if is_loadable else set()


def inputs_with_files(request: Request, tokenizer: Tokenizer, scratch: str) -> dict[str, Any]:
    """Return the `inputs` of `generate_async` for a request with files, which go in `scratch`."""
    with tempfile.TemporaryDirectory(dir=scratch or None) as folder:
        if request.images:
            load_image = release.module("inputs.utils").load_image
            images = [load_image(_written(file, folder), "pt", "cpu") for file in request.images]
            return {"prompt": tokenizer.vision.text(request), "multi_modal_data": {"image": images}}
        if not isinstance(request.prompt, str):
            raise Unsupported("TensorRT-LLM takes Whisper's prompt only as text; give it as text")
        [clip] = request.audio
        if tokenizer.speech.needs_resampling(request):
            # The library refuses any other sample rate, and leaves resampling to its clients.
            sound = tokenizer.speech.waveform(decoded(clip)), tokenizer.speech.rate
        else:
            sound = release.module("inputs.utils").load_audio(_written(clip, folder))
        return {"prompt": request.prompt, "multi_modal_data": {"audio": [sound]}}


def silence() -> dict[str, Any]:
    """Return the `inputs` for a second of silence, as Whisper takes no request without a clip."""
    sound = np.zeros(_SAMPLE_RATE, np.float32), _SAMPLE_RATE
    return {"prompt": transcription_prompt(), "multi_modal_data": {"audio": [sound]}}


def with_placeholder_ids(
    read_ids: Sequence[int], expected_ids: Sequence[int], vocab_size: int
) -> list[int]:
    """Return the ids that the engine read, with the model's own in the places of images.

    For some families the library marks those places by ids beyond the vocabulary.
    """
    if len(read_ids) != len(expected_ids):
        return list(read_ids)
    pairs = zip(read_ids, expected_ids, strict=True)
    return [read if read < vocab_size else expected for read, expected in pairs]


def _written(file: Media, folder: str) -> str:
    """Write a file into the folder, and return its path."""
    path = Path(folder, f"{file.digest}.{file.mime_type.partition('/')[2]}")
    path.write_bytes(file.data)
    return str(path)
