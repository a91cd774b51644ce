import threading

import pytest

from pytest_trtllm.core.errors import ConfigError, EngineError, Unavailable
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.pool import devices, placement
from tests.support.gpus import H100, install, uuid

T4 = {"name": "Tesla T4", "mib": 15360, "sm": 75}
BIG, SMALL = "MIG-56679450-0984-50db-83a3-7e549eb60883", f"MIG-{uuid(2)}/1/0"
SLICES = [
    {"name": "A100 MIG 3g.40gb", "uuid": BIG, "mib": 40192},
    "NOT_FOUND",
    {"name": "A100 MIG 1g.10gb", "uuid": SMALL, "mib": 9728},
]
# In a container, a sliced GPU does not tell its memory.
SLICED = {"name": "A100", "mib": "NO_PERMISSION", "sm": 80, "slices": SLICES}


@pytest.fixture
def gpus(monkeypatch):
    def find(allowed=None, boards=(H100, T4, SLICED)):
        install(monkeypatch, boards)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if allowed is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
        return devices.visible_gpus()

    return find


def test_each_gpu_and_slice_has_its_memory_and_architecture(gpus):
    found = [(gpu.id, round(gpu.memory, 1), gpu.sm) for gpu in gpus()]
    assert found == [("0", 79.6, 90), ("1", 15.0, 75), (BIG, 39.2, 80), (SMALL, 9.5, 80)]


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


def test_a_gpu_without_memory_of_its_own_has_the_hosts_and_a_forbidden_one_no_index(gpus):
    found = gpus("0,1", [H100, "NO_PERMISSION", {"name": "NVIDIA GB10", "sm": 121}])
    assert [gpu.sm for gpu in found] == [90, 121]
    assert found[1].memory > 0


def test_without_a_driver_there_is_no_gpu(gpus):
    assert gpus(None, "LIBRARY_NOT_FOUND") == gpus("0", "LIBRARY_NOT_FOUND") == []


@pytest.mark.parametrize("boards", ["LIB_RM_VERSION_MISMATCH", [H100, "GPU_IS_LOST"]])
def test_a_broken_driver_does_not_pass_for_none(gpus, boards):
    with pytest.raises(EngineError, match=r"driver failed: .*(mismatch|lost)"):
        gpus(None, boards)
    assert gpus("", boards) == []


def test_a_driver_that_hangs_is_given_up(gpus, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(devices, "_SECONDS", 0.01)
    monkeypatch.setattr(devices, "_query_nvml", lambda _: iter(over.wait, True))
    with pytest.raises(EngineError, match="it hangs"):
        gpus()
    over.set()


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


@pytest.mark.slow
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
