"""Finding a model: a path, a folder under the models root, or a hub id."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ..core.errors import ConfigError
from ..core.settings import Settings
from ..core.spec import short_name
from ..formats.model_kinds import SENTENCE_MODULES
from ..formats.tensors import check_weights
from . import checkpoint_files as files
from .files import lock, safe_name
from .progress import downloading

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Models:
    def __init__(self, settings: Settings, progress: TextIO) -> None:
        self.settings = settings
        self.progress = progress
        self._found: dict[tuple[str, str | None, bool], Path] = {}

    @property
    def root(self) -> Path | None:
        root = self.settings.models_root
        if root is not None and not root.is_dir():
            raise ConfigError(
                f"the models root {root} is not a folder; "
                "correct --trtllm-models-root or LLM_MODELS_ROOT, or unset it"
            )
        return root

    def _places(self, name: str) -> list[Path]:
        if Path(name).is_absolute():
            return [Path(name)]
        name = name.partition("@")[0]
        root = self.root
        return list(dict.fromkeys((root / name, root / short_name(name)))) if root else []

    def local(self, name: str) -> Path | None:
        """The model's folder, if it needs no hub."""
        return next((place for place in self._places(name) if place.exists()), None)

    def locate(self, name: str, revision: str | None = None, *, weights: bool = True) -> Path:
        """`name@revision` pins a hub id too. Without `weights`, only its config is needed."""
        key = (name, revision, weights)
        if key not in self._found:
            folder = self.local(name) or self._from_hub(name, revision, weights)
            if weights:
                _check_folder(folder)
            self._found[key] = folder
        return self._found[key]

    def _from_hub(self, name: str, revision: str | None, weights: bool) -> Path:
        repository, _, pinned = name.partition("@")
        revision = revision or pinned or None
        looked = [str(place) for place in self._places(name)]
        if not Path(name).is_absolute():
            looked.insert(0, f"./{name}")
        if _HUB_ID.fullmatch(repository):
            with lock(self.settings.cache / "locks" / f"download-{safe_name(repository)}"):
                try:
                    return self._download(repository, revision, weights)
                except _NotOnHub as error:
                    looked.append(f"the Hugging Face hub, at {revision or 'main'}: {error}")
        hint = "" if self.root else ", or set LLM_MODELS_ROOT to the folder that holds it"
        raise ConfigError(
            "\n  ".join((f"cannot find the model {name!r}. Looked in:", *looked))
            + f"\nCheck its name{hint}"
        )

    def _download(self, repository: str, revision: str | None, weights: bool) -> Path:
        import huggingface_hub as hub
        from huggingface_hub.constants import HF_HUB_OFFLINE

        cached = _cached(repository, revision, weights)
        if cached and re.fullmatch("[0-9a-f]{40}", revision or ""):
            return cached
        try:
            if HF_HUB_OFFLINE:
                raise ConnectionError("offline mode is on, and the model is not in the hub's cache")
            found = hub.HfApi().model_info(repository, revision=revision)
            names = [sibling.rfilename for sibling in found.siblings]
            small = (*files.CONFIG, *files.TOKENIZER, SENTENCE_MODULES, "*.index.json", "*.py")
            # The weights come last, so that having them means having everything.
            stages = [files.matching(names, small), files.weights_among(names) if weights else []]
            if cached and cached.name == found.sha:
                stages = [[name for name in s if not (cached / name).exists()] for s in stages]
            with downloading(self.progress if any(stages) else None, repository):
                for stage in filter(None, stages):
                    hub.snapshot_download(repository, revision=revision, allow_patterns=stage)
        except Exception as error:  # the hub's client has changed its errors' base more than once
            if cached:
                return cached
            raise _NotOnHub(str(error).strip().split("\n")[0] or type(error).__name__) from None
        if fetched := _cached(repository, revision, weights):
            return fetched
        raise _NotOnHub("it has no config.json with weights that transformers reads")


class _NotOnHub(Exception):
    pass


def _cached(repository: str, revision: str | None, weights: bool) -> Path | None:
    import huggingface_hub as hub

    with suppress(ValueError):
        config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
        if isinstance(config, str):
            folder = Path(config).parent
            if not weights or (files.weight_files(folder) and not files.missing_shards(folder)):
                return folder
    return None


def _check_folder(folder: Path) -> None:
    found = files.weight_files(folder)
    if not found:
        raise ConfigError(
            f"{folder} has no weights (*.safetensors, pytorch_model*.bin or *.engine); "
            "give the model's own folder, or set no_weights to use its config alone"
        )
    if folder.is_dir() and (missing := files.missing_shards(folder)):
        raise ConfigError(f"{folder} lacks {', '.join(missing)}; finish the download")
    for path in found:
        check_weights(path)
