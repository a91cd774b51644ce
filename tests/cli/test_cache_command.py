import os
import re

import pytest

from pytest_trtllm.store.engines import MANIFEST, EngineCache


@pytest.fixture
def cache(project):
    """Three engines of 1 MiB under the project's own setting. The oldest is in use."""
    project.write("pytest.ini", "[pytest]\ntrtllm_cache = store\ntrtllm_cache_size = 0.002\n")
    cache = EngineCache(project.folder / "store", 1)
    held = [
        cache.hold(name, {}, lambda folder: (folder / "engine").write_bytes(bytes(2**20)))
        for name in ("busy", "old", "new")
    ]
    for day, entry in enumerate(held):
        os.utime(entry.folder / MANIFEST, (0, 86400 * day))
    for entry in held[1:]:
        entry.lock.release()
    with held[0].lock:
        yield cache


def names(cache):
    return [entry.folder.name.partition("-")[0] for entry in cache.entries()]


def test_listing_removes_nothing(project, cache):
    text = project.command("cache", TZ="UTC").text
    assert re.findall(r"1.0 MiB  (\S+) 00:00  (\w+) +(\w+)-", text) == [
        ("1970-01-01", "yes", "busy"),
        ("1970-01-02", "no", "old"),
        ("1970-01-03", "no", "new"),
    ]
    assert "3 engines, 3.0 MiB of 2.0 MiB" in text
    assert names(cache) == ["busy", "old", "new"]


def test_pruning_spares_what_is_in_use(project, cache):
    assert "removed old-" in project.command("cache", "--prune").text
    assert names(cache) == ["busy", "new"]
    assert project.command("cache", "--prune", "--keep", "0").code == 0
    assert names(cache) == ["busy"]


@pytest.mark.parametrize(
    "flags", ["--keep=0", "--prune --keep=-1", "--prune --kepe=9", "--prune a"]
)
def test_a_mistake_removes_nothing(project, cache, flags):
    assert project.command("cache", *flags.split()).code == 4
    assert len(names(cache)) == 3
