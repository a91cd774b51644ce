"""Writers that are killed, and several at once."""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_trtllm.core import atomic
from pytest_trtllm.store import fingerprints
from pytest_trtllm.store.engines import EngineCache
from pytest_trtllm.store.files import write_atomically

KILLED = """
import os, pathlib, sys
from pytest_trtllm.store.files import write_atomically
os.fsync = lambda _: os.kill(os.getpid(), int(sys.argv[2]))
write_atomically(pathlib.Path(sys.argv[1]), "new")
"""


def killed_while_writing(path, number):
    path.write_text("old")
    ended = subprocess.run([sys.executable, "-c", KILLED, path, str(int(number))], check=False)
    assert ended.returncode == -number


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_writer_keeps_the_old_file_and_a_later_write_cleans_up(tmp_path, number):
    killed_while_writing(tmp_path / "a.json", number)
    [leftover] = set(tmp_path.iterdir()) - {tmp_path / "a.json"}
    assert list(contents(leftover).values()) == ["new"]
    write_atomically(tmp_path / "b.json", "b")
    assert leftover.exists(), "one so recent may belong to a live writer"
    (tmp_path / ".notes.tmp").write_text("mine")
    long_ago = time.time() - atomic.ABANDONED_AFTER_SECONDS - 1
    for path in tmp_path.iterdir():
        os.utime(path, (long_ago, long_ago))
    write_atomically(tmp_path / "b.json", "b")
    assert contents(tmp_path) == {"a.json": "old", "b.json": "b", ".notes.tmp": "mine"}


@pytest.mark.parametrize("umask", [0o002, 0o022, 0o077])
def test_files_and_cached_engines_get_the_permissions_of_the_umask(tmp_path, umask):
    previous = os.umask(umask)
    try:
        write_atomically(tmp_path / "a.json", "a")
        engine = EngineCache(tmp_path, 1).hold("engine", {}, lambda folder: (folder / "e").touch())
        engine.lock.release()
    finally:
        os.umask(previous)
    assert (tmp_path / "a.json").stat().st_mode & 0o777 == 0o666 & ~umask
    assert engine.folder.stat().st_mode & 0o777 == 0o777 & ~umask


def test_writers_to_one_folder_spare_each_others_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: os.sched_yield())
    names = [str(number % 8) for number in range(120)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: write_atomically(tmp_path / name, name), names))
    assert contents(tmp_path) == {name: name for name in names}


@pytest.mark.parametrize("cache_is_usable", [True, False])
def test_weights_are_hashed_once_however_many_ask(tmp_path, monkeypatch, cache_is_usable):
    (weights := tmp_path / "model.safetensors").write_bytes(b"weights")
    if not cache_is_usable:
        (tmp_path / "cache").touch()
    real, hashed, both = hashlib.sha256, [], threading.Barrier(2)

    def sha256(*data):
        if not data:
            hashed.append(weights)
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait(0.3)
        return real(*data)

    monkeypatch.setattr(fingerprints, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(fingerprints, "_FINE_SETTLED_SECONDS", -1)
    monkeypatch.setattr(hashlib, "sha256", sha256)
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(fingerprints.Fingerprints(tmp_path / "cache").file, [weights] * 2))
    assert found == [real(b"weights").hexdigest()] * 2
    assert len(hashed) == (1 if cache_is_usable else 2)
