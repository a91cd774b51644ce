import os

import pytest

from pytest_trtllm.core.errors import ConfigError, Unavailable
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.runtime import placement
from pytest_trtllm.runtime.devices import visible_gpus

from .node import H100, nvidia_smi, uuid

T4 = "Tesla T4, 15360, 7.5"
# In a container, a sliced GPU does not tell its memory.
SLICED = "NVIDIA A100-SXM4-80GB, [Insufficient Permissions], 8.0"
BIG, SMALL = "MIG-56679450-0984-50db-83a3-7e549eb60883", f"MIG-{uuid(2)}/1/0"


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    def find(allowed=None, boards=(H100, T4, SLICED), **keywords):
        slices = {2: [("3g.40gb", BIG), ("1g.10gb+me", SMALL)]}
        nvidia_smi(tmp_path, boards, slices, **keywords)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if allowed is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
        return visible_gpus()

    return find


def test_each_gpu_and_slice_has_its_memory_and_architecture(gpus):
    found = [(gpu.id, round(gpu.memory, 1), gpu.sm) for gpu in gpus()]
    assert found == [("0", 79.6, 90), ("1", 15.0, 75), (BIG, 37.3, 80), (SMALL, 9.3, 80)]


@pytest.mark.parametrize(
    ("allowed", "ids"),
    [
        ("1,0", ["1", "0"]),
        (f"{uuid(1)}, 0", [uuid(1), "0"]),
        (uuid(1)[:12], [uuid(1)[:12]]),
        (SMALL, [SMALL]),
        ("2", [BIG]),
        (f"0,{uuid(0)}", [uuid(0)]),
        ("1,-2,0", ["1"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_only_the_callers_gpus_are_used(gpus, allowed, ids):
    assert [gpu.id for gpu in gpus(allowed)] == ids


@pytest.mark.parametrize("allowed", ["7", "GPU-", "first"])
def test_a_name_for_no_single_gpu_is_refused(gpus, allowed):
    with pytest.raises(ConfigError, match=f"CUDA_VISIBLE_DEVICES has '{allowed}'"):
        gpus(allowed)


def test_a_warning_or_a_missing_value_loses_no_gpu(gpus):
    warning = "WARNING: infoROM is corrupted at gpu 0000:01:00.0"
    boards = [H100, "NVIDIA GB10, [N/A], 12.1", "Tesla T4, 15360, [N/A]"]
    found = gpus("0,1", boards, warning=warning, status=14)
    assert [gpu.sm for gpu in found] == [90, 121]
    assert found[1].memory > 0


def place(gpus, remote=False, **fields):
    where = placement.for_engine(LLMSpec("m", **fields), gpus, remote)
    return where.count, [gpu.id for gpu in where.candidates]


def test_a_job_is_offered_only_the_gpus_that_suit_it(gpus):
    found = gpus()
    assert place(found, min_gpu_memory=20) == (1, ["0", BIG])
    assert place(found, quantization="fp8") == (1, ["0"])
    assert place(found, tp=2) == (2, ["0", "1"])
    assert place(found, tp=8, remote=True) == (None, [])


def test_ranks_and_the_oracle_do_not_span_slices(gpus):
    slices = gpus(f"{BIG},{SMALL}")
    with pytest.raises(Unavailable, match="cannot span MIG slices"):
        place(slices, tp=2)
    assert placement.for_oracle(LLMSpec("m"), 100, slices, False).count == 1


def test_a_server_takes_gpus_only_if_we_start_it(gpus):
    found, remote = gpus("0"), {"backend": "openai", "url": "http://127.0.0.1:1/v1"}
    assert place(found, **remote) == (0, [])
    assert place(found, **remote, server=["serve"]) == (1, ["0"])


@pytest.mark.parametrize(
    ("flags", "status"), [((), "skipped"), (["--trtllm-strict"], "unavailable")]
)
def test_what_the_node_cannot_run_is_skipped_unless_strict(make_node, flags, status):
    node = make_node(gpus=3)
    node.job("fits", tp=2)
    node.job("wide", tp=4)
    node.job("large", min_gpu_memory=100)
    node.job("new", min_sm=100)
    run = node.pytest(*flags, CUDA_VISIBLE_DEVICES=f"2,{uuid(1)}")
    assert run.code == (1 if flags else 0), run
    assert run.statuses == {"fits": "passed", **dict.fromkeys(("wide", "large", "new"), status)}
    assert "needs 4 GPUs for tp=4 x pp=1, and this run has 2" in run.results["wide"]["summary"]
    assert "100 GiB, and the NVIDIA H100 80GB HBM3 has 79.6" in run.results["large"]["summary"]
    assert "SM 100 or later" in run.results["new"]["summary"]
    assert [entry["gpus"] for entry in node.diary("load")] == [["2", uuid(1)]]


def test_collection_loads_no_cuda_library_and_starts_no_worker(make_node):
    node = make_node(gpus=2)
    (node.folder / "conftest.py").write_text(
        "import pathlib, sys\n"
        "def pytest_collection_finish(session):\n"
        "    heavy = {'torch', 'tensorrt_llm', 'transformers'} & set(sys.modules)\n"
        "    mapped = 'libcuda' in pathlib.Path('/proc/self/maps').read_text()\n"
        "    print(f'collected: {bool(session.items)}, loaded: {sorted(heavy)}, {mapped}')\n"
    )
    run = node.pytest("--trtllm-bundled", "--collect-only", "-q")
    assert "collected: True, loaded: [], False" in run.text, run
    assert not (node.cache / "workers").exists()
