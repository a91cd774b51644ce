"""Ways to resize an image that healthy engines use in place of Pillow's."""

from unittest.mock import patch

import numpy as np
import torch
from PIL import Image


def _lanczos(distance):
    return torch.sinc(distance) * torch.sinc(distance / 3) * (distance.abs() < 3)


def _bicubic(distance):
    x = distance.abs()
    near, far = (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4)
    return torch.where(x < 1, near, far) * (x < 2)


def _bilinear(distance):
    return (1 - distance.abs()).clamp(min=0)


_KERNELS = {
    Image.Resampling.LANCZOS: _lanczos,
    Image.Resampling.BICUBIC: _bicubic,
    Image.Resampling.BILINEAR: _bilinear,
}


def _weights(kernel, old, new):
    """Return the [new, old] matrix that resizes one axis with antialiasing."""
    scale = old / new
    centres = (torch.arange(new) + 0.5) * scale
    weights = kernel((torch.arange(old) + 0.5 - centres[:, None]) / max(scale, 1))
    return weights / weights.sum(1, keepdim=True)


def resize_with_torch():
    """Return a context in which Pillow's filters are computed as matrix products in float32.

    That is the same filter with other rounding, as on a GPU. It shares no code with the oracle's.
    """

    def resize(image, size, resample=Image.Resampling.BICUBIC, **_):
        kernel = _KERNELS[resample]
        pixels = torch.tensor(np.asarray(image)).float().movedim(-1, 0)
        rows, columns = (
            _weights(kernel, image.height, size[1]),
            _weights(kernel, image.width, size[0]),
        )
        resized = (rows @ pixels @ columns.T).round().clamp(0, 255)
        return Image.fromarray(resized.byte().movedim(0, -1).numpy())

    return patch.object(Image.Image, "resize", resize)
