"""A vision-language model's processor, which turns a request with images into the model's inputs.

This is the preprocessing that the oracle takes to be right. It always resizes with Pillow if it
can, so that a reference does not depend on whether torchvision is installed.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np
import transformers
from PIL import Image, ImageOps

from ..core.content_parts import parts_of
from ..core.errors import ConfigError, Unsupported
from ..core.frozen import thaw
from ..core.generation import Request
from ..core.images import opened
from ..core.media import Media

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

# A request's pixels can take a second to prepare, and 100 MiB to keep.
_CACHED_REQUESTS = 32
_HAS_BACKENDS = find_spec("transformers.image_processing_backends") is not None
_USE_PILLOW = {"backend": "pil"} if _HAS_BACKENDS else {"use_fast": False}
_resize = Image.Image.resize


class ImageProcessor:
    """The processor in a model's `folder`, with the chat template and tokenizer that it goes with.

    Planted faults override `picture` and `pictures`.
    """

    def __init__(self, folder: str, tokenizer: Tokenizer) -> None:
        try:
            self.raw = _load(folder)
        except Exception as error:  # Each family's processor has errors of its own.
            reason = " ".join(str(error).split())
            raise Unsupported(
                f"transformers {transformers.__version__} cannot load the image processor in "
                f"{folder} ({reason:.300}). Install what it asks for, or test the text alone with "
                "the suite's setting `images: false`"
            ) from error
        self.raw.tokenizer = tokenizer.raw
        # The processor may have a chat template of its own, which servers prefer too.
        self._templates = copy.copy(tokenizer)
        self._templates.raw = copy.copy(tokenizer.raw)
        self._templates.raw.chat_template = self.raw.chat_template or tokenizer.raw.chat_template
        vars(self._templates).pop("template_variables", None)
        self._rounds_once = False
        self._cached = lru_cache(_CACHED_REQUESTS)(self._process)

    def picture(self, file: Media) -> Image.Image:
        """Return an image as a viewer shows it: upright, in RGB, and on white where transparent."""
        return on_white(ImageOps.exif_transpose(opened(file)))

    def pictures(self, text: str, files: Sequence[Media]) -> list[Image.Image]:
        """Return the pictures that belong in the rendered prompt `text`, in order."""
        return list(map(self.picture, files))

    def text(self, request: Request) -> str:
        """Return the request's rendered chat, which has one placeholder for each image."""
        prompt: Any = request.prompt
        # Such templates expect every message's content to be a list of parts.
        messages = thaw([{**message, "content": parts_of(message)} for message in prompt])
        return self._templates.checked_text(messages, request.template_arguments)

    def inputs(self, request: Request) -> Mapping[str, Any]:
        """Return the model's arguments for the request's prompt, as tensors for a batch of one."""
        return self._cached(self.text(request), tuple(request.images), self._rounds_once)

    def prompt_ids(self, request: Request) -> tuple[int, ...]:
        """Return the prompt's token ids, with as many placeholders as each image has tokens."""
        return tuple(self.inputs(request)["input_ids"][0].tolist())

    def _process(self, text: str, files: Sequence[Media], rounds_once: bool) -> Mapping[str, Any]:
        """Return what the processor makes of a rendered prompt and its images."""
        pictures = self.pictures(text, files)
        resizing = patch.object(Image.Image, "resize", _resize_in_floats)
        try:
            with resizing if rounds_once else nullcontext():
                # The template writes the special tokens itself.
                return self.raw(
                    text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"
                )
        except (ValueError, IndexError) as error:
            names = ", ".join(file.name for file in files)
            raise ConfigError(
                f"the model's processor refuses the prompt with {names} ({error!s:.200}); give "
                "images that this model takes, and no image token in the text"
            ) from None

    @contextmanager
    def other_rounding(self) -> Iterator[None]:
        """Within the block, resize as a GPU does: with the same filter, but rounding only once.

        Pillow rounds to 8 bits after each of its two passes. A healthy engine may do either.
        """
        with patch.object(self, "_rounds_once", True):
            yield


def _load(folder: str) -> Any:
    """Return the processor in a folder, with Pillow's image processor if there is one."""
    with ExitStack() as patches:
        if not find_spec("torchvision"):
            # Many processors also have a part for videos, which we never use and which needs it.
            from transformers.models.auto.video_processing_auto import AutoVideoProcessor

            for owner, name in (
                (AutoVideoProcessor, "from_pretrained"),
                (transformers.ProcessorMixin, "check_argument_for_proper_class"),
            ):
                patches.enter_context(patch.object(owner, name, return_value=None))
        processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
        folder, **_USE_PILLOW
    )
    return processor


def on_white(image: Image.Image) -> Image.Image:
    """Return the image in RGB, with white behind any pixels that are transparent."""
    if "A" not in image.getbands() and "transparency" not in image.info:
        return image.convert("RGB")
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _resize_in_floats(image: Image.Image, *args: Any, **kwargs: Any) -> Image.Image:
    """Resize an 8-bit image as `Image.resize` does, but in floats, and round the result."""
    if image.mode not in ("RGB", "L"):
        return _resize(image, *args, **kwargs)
    bands = [np.asarray(_resize(band.convert("F"), *args, **kwargs)) for band in image.split()]
    rounded = [Image.fromarray(band.round().clip(0, 255).astype(np.uint8)) for band in bands]
    return Image.merge(image.mode, rounded)
