"""The faults in reading images that `faulty_vllm` can plant, for a model of SmolVLM's family.

They have the names and sizes of the embedded engine's. Each is a function that returns a patch.
"""

from contextlib import ExitStack
from functools import partial
from pkgutil import resolve_name
from unittest.mock import patch

from PIL import Image

from pytest_trtllm.core.media import IMAGE, Media

from .resizing import resize_with_torch

_LOAD_IMAGE = "vllm.multimodal.media.image.ImageMediaIO.load_bytes"
_WITH_BYTES = "vllm.multimodal.media.base.MediaWithBytes"
_RESOLVE_ITEMS = "vllm.entrypoints.chat_utils._resolve_items"
_HASH = "vllm.multimodal.hasher.MultiModalHasher.hash_kwargs"
_PREPROCESS = "transformers.image_processing_utils.BaseImageProcessor.__call__"
_EMBEDDED_FAULTS = "pytest_trtllm.backends.transformers.faults.images:FAULTS"
_DECODING_FAULTS = ("swapped-channels", "ignored-exif", "black-background", "ignored-palette")
_HEAD_WIDTH = 64


def _misdecoding(name):
    """Return a patch under which vLLM decodes files as the embedded engine's fault `name` does."""
    faulty_decoder = object.__new__(resolve_name(_EMBEDDED_FAULTS)[name])

    def load(_, data):
        picture = faulty_decoder.picture(Media(IMAGE, data))
        # A later step could otherwise still turn it by its EXIF data.
        picture.info.clear()
        return resolve_name(_WITH_BYTES)(picture, data)

    return patch(_LOAD_IMAGE, load)


def _preprocessing_with(**settings):
    """Return a patch that overrides these settings of the model's image processor."""
    preprocess = resolve_name(_PREPROCESS)
    return patch(_PREPROCESS, lambda *args, **kwargs: preprocess(*args, **kwargs | settings))


def _swapped_images():
    """Return a patch under which a chat's images go into each other's places."""
    resolve = resolve_name(_RESOLVE_ITEMS)

    def reversed_items(items_by_modality, *args):
        return resolve({kind: items[::-1] for kind, items in items_by_modality.items()}, *args)

    return patch(_RESOLVE_ITEMS, reversed_items)


def _stale_cache():
    """Return a patch under which vLLM's caches know an image by its size alone."""
    real_hash = resolve_name(_HASH)
    return patch(_HASH, lambda image, **others: real_hash(size=image.size, **others))


def changed_weights(changes):
    """Return a patch that gives each parameter the value that it is paired with.

    Values are copied into place, because a CUDA graph keeps reading the same memory.
    """
    undoing = ExitStack()
    for parameter, value in changes:
        if not parameter.numel():
            raise ValueError("vLLM has repacked this weight, as its CPU build does; use a GPU")
        undoing.callback(parameter.data.copy_, parameter.data.clone())
        parameter.data.copy_(value)
    return undoing


def _vision_layer(model, depth):
    """Return the vision tower's layer at `depth`, a fraction from 0 to below 1."""
    layers = model.model.vision_model.encoder.layers
    return layers[int(depth * len(layers))]


def _scaled(parameters, factor):
    """Return a patch that multiplies these parameters by `factor`."""
    return changed_weights([(parameter, factor * parameter.data) for parameter in parameters])


def _lost_head(model):
    """Return a patch that removes the first attention head of the tower's middle layer."""
    weight = _vision_layer(model, 0.5).self_attn.out_proj.weight
    damaged = weight.data.clone()
    damaged[:, :_HEAD_WIDTH] = 0
    return changed_weights([(weight, damaged)])


def _int4_tower(model):
    """Return a patch that rounds the matrices in the tower's layers to INT4."""
    rounded = resolve_name("pytest_trtllm.backends.transformers.quantize:rounded")
    matrices = [
        weight for weight in model.model.vision_model.encoder.parameters() if weight.ndim == 2
    ]
    return changed_weights([(weight, rounded(weight.data, "int4")) for weight in matrices])


def _shifted_tokens(model):
    """Return a patch that moves each vector of a tile to the next token's place."""
    return model.model.connector.register_forward_hook(lambda _, __, output: output.roll(1, -2))


VARIANTS = {"other resize": resize_with_torch}
SERVER_FAULTS = {name: partial(_misdecoding, name) for name in _DECODING_FAULTS} | {
    "other-normalisation": partial(
        _preprocessing_with, image_mean=(0.485, 0.456, 0.406), image_std=(0.229, 0.224, 0.225)
    ),
    "nearest-resize": partial(_preprocessing_with, resample=Image.Resampling.NEAREST),
    "other-resize-filter": partial(_preprocessing_with, resample=Image.Resampling.BICUBIC),
    "swapped-images": _swapped_images,
    "stale-image-cache": _stale_cache,
}
WORKER_FAULTS = {
    "skipped-vision-mlp": lambda model: _scaled([_vision_layer(model, 0.5).mlp.fc2.weight], 0),
    "scaled-vision-matrix": lambda model: _scaled(
        _vision_layer(model, 0.3).mlp.fc2.parameters(), 1.25
    ),
    "lost-vision-head": _lost_head,
    "int4-vision-tower": _int4_tower,
    "scaled-connector": lambda model: _scaled(model.model.connector.parameters(), 1.25),
    "shifted-image-tokens": _shifted_tokens,
}
