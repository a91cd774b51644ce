"""Input past a limit is refused by a process that has little memory and CPU time."""

import gzip
import io
import json
import multiprocessing
import os
import re
import resource
import tarfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from pytest_trtllm.backends.openai.client import Client
from pytest_trtllm.core import contents, input_limits, lora
from pytest_trtllm.core.errors import ConfigError, EngineError
from pytest_trtllm.formats.config import read_config
from pytest_trtllm.formats.lists import read_list
from pytest_trtllm.formats.prompts import read_prompts
from pytest_trtllm.formats.tensors import check_weights
from pytest_trtllm.formats.text import read_text
from pytest_trtllm.store import references
from tests.support.models import ROOT
from tests.support.openai_servers import Plain, serving

from .readers import read_adapter

MEMORY, CPU_SECONDS = 1024 * input_limits.MIB, 60
_LEVELS = (f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]" for n in range(1, 12))
ALIAS_BOMB = "\n".join(["l0: &l0 x", *_LEVELS])


def cap():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, used + MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


@pytest.fixture(scope="module")
def capped():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), cap) as pool:
        yield lambda *call: pool.submit(*call).result()


@pytest.mark.slow
def test_the_cap_is_real(capped):
    with pytest.raises(MemoryError):
        capped(bytearray, 2 * MEMORY)


def member(name, size, data=b"", kind=tarfile.REGTYPE):
    """A tar member's header, which may claim more than follows."""
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf() + data.ljust(-(-len(data) // 512) * 512, b"\0")


@pytest.mark.parametrize(
    ("read", "name", "content", "message"),
    [
        (read_config, "a.yaml", lambda: ALIAS_BOMB, "over 1,000,000 values"),
        (read_config, "a.yaml", lambda: "[" * 10**6, "(64 levels|nesting depth)"),
        (read_config, "a.yaml", lambda: "version: " + "9" * 10**6, "over 100 digits"),
        (read_config, "a.yaml", lambda: "#" * (9 << 20), "larger than 8 MiB"),
        (read_prompts, "a.json", lambda: "[" * 10**6, "over 64 levels"),
        (read_prompts, "a.json", lambda: "[" + "[]," * 16_000_000 + "[]]", "30,000,000 values"),
        (read_prompts, "a.txt", lambda: "a\n" * 6_000_000, "over 5,000,000 lines"),
        (read_prompts, "a.txt", lambda: "a\n" * 1_100_000, "over 1,000,000 rows"),
        (read_prompts, "a.csv", lambda: "prompt" + "," * 31_000_000, "30,000,000 values"),
        (read_list, "a.txt", lambda: "a" + "[" * 10**6, "over 4,096 characters"),
        (references.read, "a.json", lambda: '{"rows":' * 10**5, "over 64 levels"),
        (check_weights, "a.safetensors", lambda: b"\xff" * 64, "header.?too.?large"),
        (read_adapter, "a.nemo", lambda: member(lora.NEMO_CONFIG, 7 << 30), "unpacks to over"),
        (
            read_adapter,
            "a.nemo",
            lambda: gzip.compress(member("zeros", 7 << 30)) + gzip.compress(bytes(1 << 24)) * 448,
            "unpacks to over",
        ),
        (
            read_adapter,
            "a.nemo",
            lambda: member(lora.NEMO_CONFIG, len(ALIAS_BOMB), ALIAS_BOMB.encode()) + bytes(1024),
            "over 1,000,000 values",
        ),
        (
            read_adapter,
            "a.nemo",
            lambda: gzip.compress(member("name", 7 << 30, kind=tarfile.GNUTYPE_LONGNAME)),
            "unpacks to over",
        ),
        (read_adapter, "a.nemo", lambda: member("empty", 0) * 10_001, "over 10,000 members"),
    ],
    ids=range(17),
)
@pytest.mark.slow
def test_a_file_past_a_limit_is_named(capped, tmp_path, read, name, content, message):
    path, data = tmp_path / name, content()
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    with pytest.raises(ConfigError, match=f"(?i){path}.*{message}"):
        capped(read, path)
    path.unlink()


@pytest.mark.slow
def test_an_endless_file_is_refused(capped):
    with pytest.raises(ConfigError, match="/dev/zero is larger than 256 MiB"):
        capped(read_prompts, Path("/dev/zero"))


def test_a_pipe_that_nobody_writes_to_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(input_limits, "PIPE_SECONDS", 0.1)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="a stream that did not end"):
        read_text(tmp_path / "pipe")


def test_weights_that_would_unpack_to_much_more_are_refused():
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data/0", bytes(16 << 20))
    with pytest.raises(ConfigError, match="unpacks to over 8 MiB"):
        contents.check_zip("weights", data.getvalue())


def test_a_pattern_that_would_backtrack_for_years_is_stopped(monkeypatch):
    monkeypatch.setattr(input_limits, "PATTERN_SECONDS", 0.1)
    with (
        pytest.raises(ConfigError, match="took over"),
        input_limits.pattern_time_limit("the pattern"),
    ):
        re.fullmatch("(a*)*b", "a" * 80)


def ask(url):
    return Client(url, "", timeout=600).get("/v1/models")


@pytest.mark.parametrize(
    ("piece", "count", "message"),
    [
        (b" " * input_limits.MIB, 10**9, "over 536,870,912 bytes"),
        (b"[" * input_limits.MIB, 1, "over 64 levels"),
        (b"[]," * input_limits.MIB, 16, "over 30,000,000 values"),
    ],
    ids=["endless", "deep", "many"],
)
@pytest.mark.slow
def test_a_reply_past_a_limit_is_an_engine_error(capped, pythia, piece, count, message):
    def flood(http):
        http.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        for _ in range(count):
            http.wfile.write(piece)

    app = Plain(pythia)
    app.handle = flood
    with serving(app) as url, pytest.raises(EngineError, match=message):
        capped(ask, url)


def test_the_manual_states_each_limit():
    page = (ROOT / "docs/limits.md").read_text(encoding="utf-8")
    for name, limit in vars(input_limits).items():
        if not name.isupper() or name == "MIB":
            continue
        for value in limit if isinstance(limit, tuple) else [limit]:
            forms = (f"{value:,}", f"{value / 2**20:g} MiB", f"{value / 2**30:g} GiB")
            assert any(re.search(rf"(?<![\d,]){form}(?![\d,]\d)", page) for form in forms), name


@pytest.mark.slow
def test_a_config_of_too_many_tests_is_refused(capped, tmp_path):
    suites = json.dumps(["drift"] * 100)
    path = tmp_path / "a.yaml"
    path.write_text(f"models:\n- {{model: m, suites: {suites}, configs: {[{}] * 1001}}}")
    with pytest.raises(ConfigError, match="over 100,000 tests"):
        capped(read_config, path)
