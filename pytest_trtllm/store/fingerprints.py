"""Identifying models and adapters by digests of their content, wherever their files are."""

from __future__ import annotations

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ..core.contents import sha256
from ..core.errors import ConfigError
from ..core.frozen import digest
from ..formats.text import read_json_config
from . import checkpoint_files
from .files import lock, write_atomically

# These keys say where and how a config was saved, and nothing about the model.
_IGNORED_CONFIG_KEYS = ("transformers_version", "_name_or_path", "_from_model_config")
# A file that was just written could change again within one tick of its file system's clock, and
# keep its timestamps. So its hash is cached only once it is this old. A tick is up to two seconds
# where timestamps are whole seconds, and else a hundredth.
_SETTLED_SECONDS, _FINE_SETTLED_SECONDS = 2, 0.2
_HASHING_THREADS = 8


class Fingerprints:
    """Digests of the files of models and adapters.

    Hashing a large model takes minutes, so each file's hash is cached until the file changes.
    """

    def __init__(self, cache: Path) -> None:
        self.folder = cache / "fingerprints"
        self.locks = cache / "locks"

    def model(self, folder: Path) -> dict[str, str]:
        """Return the digests of a model's "weights", "config" and "tokenizer", by those names."""
        names = checkpoint_files.names_in(folder)
        tokenizer_files = checkpoint_files.matching(names, checkpoint_files.TOKENIZER)
        return {
            "weights": self.weights(folder),
            "config": self.config(folder),
            "tokenizer": digest({name: self.file(folder / name) for name in tokenizer_files}),
        }

    def weights(self, folder: Path) -> str:
        """Return one digest of the content of all of a model's weight files."""
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            return digest(list(threads.map(self.file, checkpoint_files.weight_files(folder))))

    def adapter(self, path: Path) -> str:
        """Return a digest of a LoRA adapter's folder or archive. Raise ConfigError if absent."""
        files = sorted(path.glob("adapter_*")) if path.is_dir() else [path]
        if not files or not path.exists():
            raise ConfigError(f"there is no adapter at {path}; give its folder or .nemo file")
        return digest([self.file(file) for file in files])

    def config(self, folder: Path) -> str:
        """Return a digest of the values in a model's config files, less those on their origin."""
        configs = {}
        for name in checkpoint_files.CONFIG:
            if (folder / name).is_file():
                config = read_json_config(folder / name)
                configs[name] = {
                    key: value for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS
                }
        return digest(configs)

    def file(self, path: Path) -> str:
        """Return a file's SHA-256, from the cache if possible. Raise ConfigError if unreadable."""
        try:
            with ExitStack() as locks:
                # Other processes wait for the first one's hash. A read-only cache only costs time.
                with suppress(ConfigError):
                    locks.enter_context(lock(self.locks / f"hash-{digest(str(path.resolve()))}"))
                return self._cached_hash(path)
        except OSError as error:
            raise ConfigError(
                f"cannot read {path}: {error.strerror}; restore it, or make it readable"
            ) from None

    def _cached_hash(self, path: Path) -> str:
        """Return the cached SHA-256 of a file, or else compute it and add it to the cache.

        Raise ConfigError if the file changes while it is read.
        """
        started_ns = time.time_ns()
        version = _FileVersion.of(path)
        cache_file = self.folder / digest(version, 32)
        with suppress(OSError):
            cached = cache_file.read_bytes()
            if re.fullmatch(b"[0-9a-f]{64}", cached):
                return cached.decode()
        file_hash = sha256([path])
        if _FileVersion.of(path) != version:
            raise ConfigError(f"{path} changed while it was read; run again once it is written")
        settled_seconds = _FINE_SETTLED_SECONDS if version.changed_ns % 10**9 else _SETTLED_SECONDS
        if started_ns - version.changed_ns > settled_seconds * 10**9:
            with suppress(ConfigError):
                write_atomically(cache_file, file_hash)
        return file_hash


class _FileVersion(NamedTuple):
    """A file's metadata, of which something differs whenever its content has changed.

    `changed_ns` is the inode's change time. That cannot be set back, as `cp -p` does with the
    modification time.
    """

    real_path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> _FileVersion:
        """Return the present metadata of the file at this path, following links."""
        stat = path.stat()
        real_path = str(path.resolve())
        return cls(real_path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
