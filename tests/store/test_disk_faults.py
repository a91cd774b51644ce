"""A full disk, a read-only folder and a second writer lose no reference."""

import multiprocessing
import os
import resource
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.store.references import Key, Reference, References
from tests.support.project import Project
from tests.test_stored import STORED

KEY = Key("model", "task", {"weights": "w"})
OLD, NEW = (Reference([{"text": letter * 5000}], {}, {}) for letter in "ab")
NOBODY = 65534


def fill_the_disk(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def forbid_writing(folder):
    for path in (folder, *folder.iterdir()):
        path.chmod(0o555)
    if os.geteuid() == 0:
        os.setuid(NOBODY)


def accept_after(fault, folder):
    fault(folder)
    store = References([folder])
    with store.guard("model", "accepting"):
        store.save(KEY, NEW, "mine")


@pytest.mark.parametrize(
    ("fault", "advice"), [(fill_the_disk, "make room there"), (forbid_writing, "folder writable")]
)
@pytest.mark.slow
def test_a_failed_write_keeps_the_old_baseline_and_leaves_no_temporary_file(fault, advice):
    # pytest's own folder is closed to other users.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = References([folder]).save(KEY, OLD, "mine")
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with pool, pytest.raises(ConfigError, match=f"cannot write {folder}.*{advice}"):
            pool.submit(accept_after, fault, folder).result()
        assert References([folder]).find(KEY, "mine") == OLD
        assert list(path.parent.iterdir()) == [path]


def test_two_runs_that_record_at_once_record_once(tmp_path, pythia):
    references = tmp_path / "references"

    def record(name):
        project = Project(shutil.copytree(STORED / "format-1", tmp_path / name))
        flags = ("--trtllm-config=accuracy.yaml", f"--trtllm-references={references}")
        return project.run(*flags, "--trtllm-record", "-m", "drift")

    with ThreadPoolExecutor() as threads:
        outcomes = list(threads.map(record, "ab"))
    assert sorted(one.statuses for one in outcomes) == [["passed"], ["recorded"]], outcomes
    assert len(list(references.glob("pythia-14m/*"))) == 1
