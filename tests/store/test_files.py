"""Writers that are killed, and several at once."""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_trtllm.store import fingerprints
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


def test_sigterm_ends_a_writer_and_leaves_no_draft(tmp_path):
    killed_while_writing(tmp_path / "a.json", signal.SIGTERM)
    assert contents(tmp_path) == {"a.json": "new"}


def test_the_next_write_removes_what_sigkill_left_and_no_file_of_the_users(tmp_path):
    killed_while_writing(tmp_path / "a.json", signal.SIGKILL)
    assert "new" in contents(tmp_path).values()
    (tmp_path / ".notes.tmp").write_text("mine")
    write_atomically(tmp_path / "b.json", "b")
    assert contents(tmp_path) == {"a.json": "old", "b.json": "b", ".notes.tmp": "mine"}


def test_writers_to_one_folder_spare_each_others_drafts(tmp_path, monkeypatch):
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
    monkeypatch.setattr(hashlib, "sha256", sha256)
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(fingerprints.Fingerprints(tmp_path / "cache").file, [weights] * 2))
    assert found == [real(b"weights").hexdigest()] * 2
    assert len(hashed) == (1 if cache_is_usable else 2)
