"""Finding a model's files from a path, a folder under the models root, or a Hugging Face id."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ..core.errors import ConfigError
from ..core.settings import Settings
from ..core.spec import short_name
from ..formats.sentence_modules import SENTENCE_FILES
from ..formats.tensors import check_weights
from . import checkpoint_files
from .files import lock, safe_name
from .progress import downloading

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT_HASH = re.compile("[0-9a-f]{40}")
_FILES_BESIDE_WEIGHTS = (
    *checkpoint_files.CONFIG,
    *checkpoint_files.TOKENIZER,
    *checkpoint_files.PROCESSOR,
    "*.index.json",
    "*.py",
)


class Models:
    """The source of models' folders. It downloads what is not local, and remembers each answer."""

    def __init__(self, settings: Settings, progress: TextIO) -> None:
        self.settings = settings
        self.progress = progress
        self._located: dict[tuple[str, str | None, bool], Path] = {}

    @property
    def root(self) -> Path | None:
        """Return the user's folder of local models, or None if none is set.

        Raise ConfigError if it is set and is not a folder.
        """
        root = self.settings.models_root
        if root is not None and not root.is_dir():
            raise ConfigError(
                f"the models root {root} is not a folder; "
                "correct --trtllm-models-root or LLM_MODELS_ROOT, or unset it"
            )
        return root

    def _local_candidates(self, name: str) -> list[Path]:
        """Return the local paths at which the named model may be, in order of preference."""
        if Path(name).is_absolute():
            return [Path(name)]
        repository, _, _ = name.partition("@")
        root = self.root
        if not root:
            return []
        return list(dict.fromkeys((root / repository, root / short_name(repository))))

    def local(self, name: str) -> Path | None:
        """Return the model's path if `name` is one or is under the models root, and else None."""
        return next((path for path in self._local_candidates(name) if path.exists()), None)

    def locate(self, name: str, revision: str | None = None, *, weights: bool = True) -> Path:
        """Return the model's folder, and download it from the hub if it is not local.

        A hub id may also be pinned as `name@revision`. With `weights` false, the weight files are
        neither downloaded nor checked. Raise ConfigError if the model is missing or incomplete.
        """
        key = (name, revision, weights)
        if key not in self._located:
            folder = self.local(name) or self._from_hub(name, revision, weights)
            if weights:
                _require_whole_weights(folder)
            self._located[key] = folder
        return self._located[key]

    def _from_hub(self, name: str, revision: str | None, weights: bool) -> Path:
        """Return the model's folder in the hub's cache, downloading it under a lock if needed.

        If it cannot be had, raise a ConfigError that lists every place that was searched.
        """
        repository, _, pinned = name.partition("@")
        revision = revision or pinned or None
        searched = [str(path) for path in self._local_candidates(name)]
        if not Path(name).is_absolute():
            searched.insert(0, f"./{name}")
        if _HUB_ID.fullmatch(repository):
            with lock(self.settings.cache / "locks" / f"download-{safe_name(repository)}"):
                try:
                    return self._download(repository, revision, weights)
                except _NotOnHub as error:
                    searched.append(f"the Hugging Face hub, at {revision or 'main'}: {error}")
        hint = "" if self.root else ", or set LLM_MODELS_ROOT to the folder that contains it"
        raise ConfigError(
            "\n  ".join((f"cannot find the model {name!r}. Looked in:", *searched))
            + f"\nCheck its name{hint}"
        )

    def _download(self, repository: str, revision: str | None, weights: bool) -> Path:
        """Download what the hub's cache lacks of a repository, and return the snapshot's folder.

        A cached copy is used as it is if the revision is a commit hash, or if the hub cannot be
        reached. Raise `_NotOnHub` if there is no usable copy either way.
        """
        import huggingface_hub as hub
        from huggingface_hub.constants import HF_HUB_OFFLINE

        cached = _cached_snapshot(repository, revision, weights)
        if cached and _COMMIT_HASH.fullmatch(revision or ""):
            return cached
        try:
            if HF_HUB_OFFLINE:
                raise ConnectionError("offline mode is on, and the model is not in the hub's cache")
            listing = hub.HfApi().model_info(repository, revision=revision)
            names = [sibling.rfilename for sibling in listing.siblings]
            batches = [checkpoint_files.matching(names, _FILES_BESIDE_WEIGHTS)]
            batches[0] += [name for name in SENTENCE_FILES if name in names]
            if weights:
                # The weights come last, so that having them means having everything.
                batches.append(checkpoint_files.weights_among(names))
            if cached and cached.name == listing.sha:
                batches = [
                    [name for name in batch if not (cached / name).exists()] for batch in batches
                ]
            with downloading(self.progress if any(batches) else None, repository):
                for batch in filter(None, batches):
                    hub.snapshot_download(repository, revision=revision, allow_patterns=batch)
        except Exception as error:  # the hub's client has changed its errors' base more than once
            if cached:
                return cached
            first_line = str(error).strip().split("\n")[0]
            raise _NotOnHub(first_line or type(error).__name__) from None
        if downloaded := _cached_snapshot(repository, revision, weights):
            return downloaded
        raise _NotOnHub("it has no config.json with weights that transformers reads")


class _NotOnHub(Exception):
    """A model could not be had from the hub or its cache. The message gives the reason."""


def _cached_snapshot(repository: str, revision: str | None, weights: bool) -> Path | None:
    """Return a repository's folder in the hub's local cache, or None if it is not there.

    With `weights`, a folder counts only if it has every weight file. Nothing is downloaded.
    """
    import huggingface_hub as hub

    with suppress(ValueError):
        config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        if not weights:
            return folder
        if checkpoint_files.weight_files(folder) and not checkpoint_files.missing_shards(folder):
            return folder
    return None


def _require_whole_weights(folder: Path) -> None:
    """Raise ConfigError if a model has no weight files, lacks a shard, or has a damaged file."""
    paths = checkpoint_files.weight_files(folder)
    if not paths:
        raise ConfigError(
            f"{folder} has no weights (*.safetensors, pytorch_model*.bin or *.engine); "
            "give the model's own folder, or set no_weights to use its config alone"
        )
    if folder.is_dir() and (missing := checkpoint_files.missing_shards(folder)):
        raise ConfigError(f"{folder} lacks {', '.join(missing)}; finish the download")
    for path in paths:
        check_weights(path)
