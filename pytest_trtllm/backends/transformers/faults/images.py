"""Faults of a vision-language model: in its preprocessing, its vision tower and its connector.

A class is mixed into the engine's image processor, and a function damages the engine.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image, ImageOps

from ....core.errors import Unsupported
from ....core.images import opened
from ....core.media import Media
from ...vision import ImageProcessor, on_white
from .. import anatomy
from ..engine import Engine
from ..quantize import rounded


class _SwappedChannels(ImageProcessor):
    """A fault in which images are read as BGR, as OpenCV gives them."""

    def picture(self, file: Media) -> Image.Image:
        """Return the picture with its red and blue channels exchanged."""
        return Image.merge("RGB", super().picture(file).split()[::-1])


class _IgnoredExif(ImageProcessor):
    """A fault in which a photograph's EXIF orientation is not applied."""

    def picture(self, file: Media) -> Image.Image:
        """Return the picture in the orientation in which its pixels are stored."""
        return on_white(opened(file))


class _BlackBackground(ImageProcessor):
    """A fault in which transparent pixels become black."""

    def picture(self, file: Media) -> Image.Image:
        """Return the picture on black."""
        image = ImageOps.exif_transpose(opened(file)).convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")


class _IgnoredPalette(ImageProcessor):
    """A fault in which a palette's indices are taken for levels of grey."""

    def picture(self, file: Media) -> Image.Image:
        """Return a palette image's indices as a picture, and any other image as it should be."""
        image = opened(file)
        if image.mode != "P":
            return super().picture(file)
        return Image.frombytes("L", image.size, image.tobytes()).convert("RGB")


class _SwappedImages(ImageProcessor):
    """A fault in which the images of one request go into each other's places."""

    def pictures(self, text: str, files: Sequence[Media]) -> list[Image.Image]:
        """Return the request's pictures in reverse order."""
        return super().pictures(text, files[::-1])


class _StaleImageCache(ImageProcessor):
    """A fault in which a cache of images is keyed by the prompt's text alone."""

    def pictures(self, text: str, files: Sequence[Media]) -> list[Image.Image]:
        """Return the pictures of the first request that had this text."""
        first_files = vars(self).setdefault("_first_files", {})
        return super().pictures(text, first_files.setdefault(text, files))


def _other_normalisation(engine: Engine) -> None:
    """Normalise with ImageNet's mean and deviation, or with halves if those are the model's own."""
    settings = engine.tokenizer.vision.raw.image_processor
    if list(settings.image_mean) == [0.485, 0.456, 0.406]:
        settings.image_mean = settings.image_std = [0.5] * 3
    else:
        settings.image_mean, settings.image_std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def _nearest_resize(engine: Engine) -> None:
    """Resize by taking the nearest pixel."""
    engine.tokenizer.vision.raw.image_processor.resample = Image.Resampling.NEAREST


def _other_resize_filter(engine: Engine) -> None:
    """Resize with the bicubic filter, or with the bilinear one if that is the model's own."""
    settings = engine.tokenizer.vision.raw.image_processor
    is_bicubic = settings.resample == Image.Resampling.BICUBIC
    settings.resample = Image.Resampling.BILINEAR if is_bicubic else Image.Resampling.BICUBIC


def _vision_layer_at(engine: Engine, depth: float) -> Any:
    """Return the vision tower's layer at `depth`, a fraction from 0 to below 1."""
    layers = anatomy.vision_layers(engine.model)
    if not layers:
        raise Unsupported("this fault needs a vision tower with a stack of layers")
    return layers[int(depth * len(layers))]


def _skipped_vision_mlp(engine: Engine) -> None:
    """Zero the last matrix of the tower's middle layer, which removes that layer's MLP."""
    anatomy.linears(_vision_layer_at(engine, 0.5))[-1].weight.data.zero_()


def _scaled_vision_matrix(engine: Engine) -> None:
    """Make the last matrix of one layer of the tower 25% too large, as a wrong scale would."""
    for tensor in anatomy.linears(_vision_layer_at(engine, 0.3))[-1].parameters():
        tensor.data.mul_(1.25)


def _lost_vision_head(engine: Engine) -> None:
    """Remove the first attention head of the tower's middle layer."""
    heads = getattr(engine.model.config.vision_config, "num_attention_heads", None)
    projections = anatomy.attention_outputs(_vision_layer_at(engine, 0.5))
    if not heads or not projections:
        raise Unsupported("this fault needs a vision tower whose attention heads can be found")
    weight = anatomy.matrix(projections[0])
    weight[:, : weight.shape[1] // heads] = 0


def _int4_vision_tower(engine: Engine) -> None:
    """Round the tower's matrices to INT4, as if it was not excluded from quantisation."""
    for layer in anatomy.vision_layers(engine.model):
        for weight in map(anatomy.matrix, anatomy.linears(layer)):
            weight.copy_(rounded(weight, "int4"))


def _connector_fault(change: Callable[[Any], Any]) -> Callable[[Engine], None]:
    """Return a fault that passes the connector's output through `change`."""

    def plant(engine: Engine) -> None:
        """Hook the connector to alter the vectors that it gives the language model."""
        connector = anatomy.connector(engine.model)
        if not connector:
            raise Unsupported("this fault needs a connector between the tower and the text model")
        connector.register_forward_hook(lambda _, __, output: change(output))

    return plant


# By the name that the option `fault` takes.
FAULTS: dict[str, Any] = {
    "swapped-channels": _SwappedChannels,
    "other-normalisation": _other_normalisation,
    "nearest-resize": _nearest_resize,
    "other-resize-filter": _other_resize_filter,
    "ignored-exif": _IgnoredExif,
    "black-background": _BlackBackground,
    "ignored-palette": _IgnoredPalette,
    "swapped-images": _SwappedImages,
    "stale-image-cache": _StaleImageCache,
    "skipped-vision-mlp": _skipped_vision_mlp,
    "scaled-vision-matrix": _scaled_vision_matrix,
    "lost-vision-head": _lost_vision_head,
    "int4-vision-tower": _int4_vision_tower,
    "scaled-connector": _connector_fault(lambda vectors: 1.25 * vectors),
    "shifted-image-tokens": _connector_fault(lambda vectors: vectors.roll(1, -2)),
}


def plant(name: str, engine: Engine) -> None:
    """Damage the engine, for good, with the fault of this name."""
    if not anatomy.vision_tower(engine.model):
        raise Unsupported("this fault needs a model with a vision tower")
    fault, processor = FAULTS[name], engine.tokenizer.vision
    if isinstance(fault, type):
        processor.__class__ = fault
    else:
        fault(engine)
