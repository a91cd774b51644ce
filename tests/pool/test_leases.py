"""Locks belong to an open file and not to a process, so threads contend as processes do."""

import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_trtllm.core.deployment import Gpu
from pytest_trtllm.pool import leases
from pytest_trtllm.store.files import try_lock

from .node import ROOT, until

GPUS = [Gpu(id=str(at), uuid=f"GPU-{at}", name="H100", memory=80, sm=90) for at in range(4)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTLLM_TEST_LEASES", str(tmp_path / "leases"))
    return tmp_path / "leases"


def queue(served, name, count, run, candidates=GPUS):
    """Returns once the job waits or has been served. It gives its GPUs back at once."""
    waiting = threading.Event()

    def job():
        lease = leases.acquire(candidates, count, waiting.set, run)
        served.append(name)
        waiting.set()
        lease.release()

    thread = threading.Thread(target=job, daemon=True)
    thread.start()
    assert waiting.wait(60)
    return thread


def test_no_gpu_is_held_twice_and_every_job_is_served():
    holders = {gpu.id: threading.Lock() for gpu in GPUS}

    def jobs(seed):
        rng = random.Random(seed)
        for count in rng.choices((1, 2, 3, 4), k=5):
            lease = leases.acquire(rng.sample(GPUS, rng.randint(count, 4)), count, run=1 + seed % 2)
            assert [holders[gpu.id].acquire(blocking=False) for gpu in lease.gpus] == [True] * count
            time.sleep(0.01)
            for gpu in lease.gpus:
                holders[gpu.id].release()
            lease.release()

    with ThreadPoolExecutor(6) as threads:
        assert len(list(threads.map(jobs, range(6), timeout=120))) == 6


def test_a_waiting_wide_job_holds_nothing_and_is_not_overtaken(folder):
    held, served = leases.acquire(GPUS, 1), []
    threads = [queue(served, "wide", 4, run=1), queue(served, "narrow", 1, run=2)]
    assert served == []
    free = until(lambda: try_lock(folder / "gpu-GPU-1"), 10)
    assert free
    free.release()
    held.release()
    for thread in threads:
        thread.join(60)
    assert served == ["wide", "narrow"]


def test_a_run_serves_its_wide_jobs_first_but_not_before_other_runs():
    held, served = leases.acquire(GPUS, 4), []
    jobs = [("own narrow", 3, 1), ("foreign", 3, 2), ("own wide", 4, 1), ("late foreign", 4, 3)]
    threads = [queue(served, *job) for job in jobs]
    held.release()
    for thread in threads:
        thread.join(60)
    assert served == ["foreign", "own wide", "own narrow", "late foreign"]


def test_a_job_does_not_wait_behind_one_for_other_gpus():
    held, served = leases.acquire(GPUS[:2], 1), []
    blocked = queue(served, "blocked", 2, 1, GPUS[:2])
    queue(served, "elsewhere", 2, 2, GPUS[2:])
    assert served == ["elsewhere"]
    held.release()
    blocked.join(60)


def test_a_killed_waiter_loses_its_place(folder):
    held, served = leases.acquire(GPUS, 1), []
    code = (
        "from pytest_trtllm.pool.leases import Gpu, acquire\n"
        f"acquire({GPUS!r}, 4, lambda: print('waiting', flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=ROOT) as waiter:
        try:
            assert waiter.stdout.readline() == b"waiting\n"
            thread = queue(served, "behind", 1, run=1)
            assert served == []
        finally:
            waiter.kill()
    thread.join(60)
    held.release()
    assert served == ["behind"]
    assert not list(folder.glob("waiting-*"))


def test_every_user_can_queue_whatever_the_umask(folder):
    mask = os.umask(0o077)
    try:
        leases.acquire(GPUS, 4).release()
    finally:
        os.umask(mask)
    assert folder.stat().st_mode & 0o7777 == 0o1777
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o644}


def test_a_folder_that_exists_keeps_its_permissions(folder):
    folder.mkdir(0o700)
    leases.acquire(GPUS, 1).release()
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_anyone_may_write_gets_the_sticky_bit(folder):
    folder.mkdir()
    folder.chmod(0o777)
    leases.acquire(GPUS, 1).release()
    assert folder.stat().st_mode & 0o7777 == 0o1777


@pytest.mark.parametrize("removed", ["the lock file", "the folder"])
def test_a_gpu_stays_leased_when_its_lock_file_is_removed(folder, removed):
    held, served = leases.acquire(GPUS[:1], 1), []
    if removed == "the folder":
        shutil.rmtree(folder)
    else:
        (folder / "gpu-GPU-0").unlink()
    thread = queue(served, "second", 1, 2, GPUS[:1])
    assert served == []
    held.release()
    thread.join(60)
    assert served == ["second"]
