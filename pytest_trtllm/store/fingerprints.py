"""What a model is, by content."""

from __future__ import annotations

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from ..core.contents import sha256
from ..core.errors import ConfigError
from ..core.frozen import digest
from ..formats.text import read_json_config
from . import checkpoint_files as files
from .files import lock, write_atomically

# These tell where a config was saved, not what the model is.
_PROVENANCE = ("transformers_version", "_name_or_path", "_from_model_config")
_SETTLED_SECONDS = 2


class Fingerprints:
    """Hashing a large model takes minutes, so each file's hash is kept until the file changes."""

    def __init__(self, cache: Path) -> None:
        self.folder = cache / "fingerprints"
        self.locks = cache / "locks"

    def model(self, folder: Path) -> dict[str, str]:
        tokenizer = files.matching(files.names_in(folder), files.TOKENIZER)
        return {
            "weights": self.weights(folder),
            "config": self.config(folder),
            "tokenizer": digest({name: self.file(folder / name) for name in tokenizer}),
        }

    def weights(self, folder: Path) -> str:
        with ThreadPoolExecutor(8) as threads:
            return digest(list(threads.map(self.file, files.weight_files(folder))))

    def adapter(self, path: Path) -> str:
        found = sorted(path.glob("adapter_*")) if path.is_dir() else [path]
        if not found or not path.exists():
            raise ConfigError(f"there is no adapter at {path}; give its folder or .nemo file")
        return digest([self.file(part) for part in found])

    def config(self, folder: Path) -> str:
        configs = {
            name: {k: v for k, v in read_json_config(folder / name).items() if k not in _PROVENANCE}
            for name in files.CONFIG
            if (folder / name).is_file()
        }
        return digest(configs)

    def file(self, path: Path) -> str:
        try:
            with ExitStack() as held:
                # Other processes wait for the first one's hash. A read-only cache only costs time.
                with suppress(ConfigError):
                    held.enter_context(lock(self.locks / f"hash-{digest(str(path.resolve()))}"))
                return self._hash(path)
        except OSError as error:
            raise ConfigError(
                f"cannot read {path}: {error.strerror}; restore it, or make it readable"
            ) from None

    def _hash(self, path: Path) -> str:
        now, stamp = time.time_ns(), _stamp(path)
        note = self.folder / digest(stamp, 32)
        with suppress(OSError):
            if re.fullmatch(b"[0-9a-f]{64}", known := note.read_bytes()):
                return known.decode()
        found = sha256([path])
        if _stamp(path) != stamp:
            raise ConfigError(f"{path} changed while it was read; run again once it is written")
        # A file written just before could change again within one tick of its clock.
        if now - stamp[-1] > _SETTLED_SECONDS * 10**9:
            with suppress(ConfigError):
                write_atomically(note, found)
        return found


def _stamp(path: Path) -> tuple[str, int, int, int, int]:
    stat = path.stat()
    # The change time cannot be set back, as `cp -p` does with the modification time.
    return str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
