"""The bundled prompts with images, which `drift` and `audit` add for a vision-language model."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..core import validation as check
from ..core.deployment import Deployment
from ..core.errors import ConfigError
from ..core.generation import Request
from ..core.images import has_transparency, is_turned
from ..core.llm import EngineInfo
from ..core.sampling import SamplingConfig
from ..formats.prompts import read_prompts
from ..store import checkpoint_files
from .task import DATA, Context

RECORDED_WITHOUT = (
    "the reference has no images, so none was sent and the vision tower did not run; record one "
    "with images by --trtllm-record, and accept any baselines again"
)
EXIF_LEFT_OUT = (
    "this engine is known to ignore EXIF orientation, and perhaps transparency, so it shows the "
    "model many photographs on their side; the bundled images that it would misread were left out, "
    "and the setting `images: true` sends them"
)


def check_setting(images: bool | None, prompts: str | None = None) -> None:
    """Raise ConfigError unless a suite's setting `images` is unset, or a flag without `prompts`."""
    if images is None:
        return
    check.flag("images", images)
    if prompts is not None:
        raise ConfigError(
            "images is for the bundled prompts; leave it out, and put your own images in the rows "
            f"of {prompts}"
        )


def bundled_requests(
    deployment: Deployment, images: bool | None, sampling: SamplingConfig
) -> list[Request]:
    """Return the bundled requests with images, or none if the model or the setting rules them out.

    If `images` is None they are added wherever the oracle can read them. If it is True, a model
    that takes none is a ConfigError.
    """
    if images and not deployment.shape.takes_images:
        raise ConfigError(
            f"images is true, but {deployment.spec.name} takes none here. That needs its own "
            "weights, a vision_config, a preprocessor_config.json and a chat template that places "
            "images; complete its folder, or leave images out"
        )
    if images is None:
        images = deployment.shape.takes_images and deployment.spec.oracle == "transformers"
    if not images:
        return []
    return [Request(row.prompt, sampling) for row in read_prompts(DATA / "images.jsonl")]


def reason_to_leave_out(info: EngineInfo, lengths: Iterable[int]) -> str | None:
    """Return why this engine gets no bundled images, or None if it does.

    `lengths` are the positions that each of those requests needs, with its output.
    """
    if "images" not in info.features:
        return "no image was sent, as this engine does not take them from us"
    if info.max_images == 0:
        return "no image was sent, as the server was started to take none"
    longest = max(lengths)
    if info.max_seq_len and longest > info.max_seq_len:
        return (
            f"no image was sent, as that needs {longest} positions and the engine has "
            f"{info.max_seq_len}"
        )
    return None


def is_known_to_fail(info: EngineInfo, request: Request) -> bool:
    """Return whether this engine takes fewer images, or every release of it misreads one of them.

    Sent by default, such a request would fail each run and hide any new fault.
    """
    if info.max_images is not None and len(request.images) > info.max_images:
        return True
    if info.ignores_alpha and any(map(has_transparency, request.images)):
        return True
    return info.ignores_exif and any(map(is_turned, request.images))


def why_known_to_fail(info: EngineInfo) -> str:
    """Return the sentence for a verdict from which such requests were left out."""
    if info.max_images is None:
        return EXIF_LEFT_OUT
    return "the server takes one image in a request, so the requests with two were left out"


def processor_hashes(context: Context) -> dict[str, str]:
    """Return the hash of each file that says how the model's images are prepared, by its name."""
    folder = Path(context.deployment.model_dir)
    names = checkpoint_files.matching(checkpoint_files.names_in(folder), checkpoint_files.PROCESSOR)
    return {name: context.fingerprints.file(folder / name) for name in names}
