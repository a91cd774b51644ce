"""Workers that start through another program, and the channel to them."""

import io
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.pool.launcher import BOOT, environment, may_leave_host, oracle_launcher
from pytest_trtllm.pool.listener import Listener
from pytest_trtllm.pool.pool import Pool
from pytest_trtllm.pool.process import WorkerProcess
from tests.support import models
from tests.support.gpus import DRIVER

from .node import until

LOOPBACK = "--trtllm-address=127.0.0.1"
# pytest gets a network of its own, joined by a veth pair to a second one for the worker.
TWO_HOSTS = """
set -e
hostname 10.0.0.1
unshare --net --uts sh -c 'hostname far; touch ready; exec sleep 600' &
far=$!
trap 'kill $far' EXIT
until [ -e ready ]; do sleep 0.1; done
ip link add name near type veth peer name far netns $far
ip address add 10.0.0.1/30 dev near
ip link set dev near up
nsenter -t $far -n sh -c 'ip address add 10.0.0.2/30 dev far && ip link set dev far up'
"$@" "--trtllm-launcher=nsenter -t $far -n -u"
"""


def works(*command):
    try:
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


@pytest.fixture(params=["mpirun", "srun"])
def launcher(request):
    if request.param == "mpirun":
        if not shutil.which("mpirun") or not shutil.which("ompi_info"):
            pytest.skip("needs Open MPI's mpirun on PATH")
        return "mpirun --allow-run-as-root --oversubscribe --bind-to none -n {ranks}"
    configured = Path(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")).exists()
    if not configured or not works("srun", "--immediate=30", "true"):
        pytest.skip("needs a working srun; tests/pool/with_slurm.sh provides one")
    return "srun --nodes 1 --ntasks {ranks}"


def seen_by_worker(run, name):
    return run.results[name]["provenance"]["settings"]


def test_a_launcher_gives_one_worker_however_many_copies_it_starts(make_node, launcher):
    node = make_node()
    node.job("three", tp=1, pp=3)
    node.job("crash", "crash")
    # Under Slurm the second engine would wait for ever for the first one's allocation.
    both = "llm.generate(['0']); llm_factory(pp=2).generate(['0'])"
    node.job("two_engines", body=both, fixtures="llm, llm_factory")
    run = node.pytest(f"--trtllm-launcher={launcher}", LOOPBACK, "--trtllm-load-timeout=120")
    assert run.statuses == {"three": "passed", "crash": "engine error", "two_engines": "ran"}, run
    seen = seen_by_worker(run, "three")["environment"]
    assert seen.get("OMPI_COMM_WORLD_SIZE", seen.get("SLURM_NTASKS")) == "3"
    assert "last words were generate" in run.results["crash"]["summary"]
    assert [entry["name"] for entry in node.diary("load")].count("three") == 1
    assert node.settle() == []


def test_a_launchers_ranks_do_not_survive_pytest(make_node, launcher):
    node = make_node()
    node.job("stuck", "hang", tp=2)
    run = node.start(f"--trtllm-launcher={launcher}", LOOPBACK)
    assert until(lambda: node.diary("generate")), run
    run.process.kill()
    run.finish()
    assert node.settle() == []


def test_another_python_needs_no_installation(make_node):
    node = make_node(gpus=1)
    venv.create(node.folder / "other", symlinks=True)
    python = node.folder / "other" / "bin" / "python"
    assert works(python, "-I", "-c", "import json")
    assert not works(python, "-I", "-c", "import pytest_trtllm")
    node.job("elsewhere")
    node.job("wrong_venv", backend="tensorrt-llm")
    run = node.pytest(f"--trtllm-launcher={python}", PYTHONPATH=f"{DRIVER}:{node.folder / 'site'}")
    assert run.statuses == {"elsewhere": "passed", "wrong_venv": "config error"}, run
    assert seen_by_worker(run, "elsewhere")["python"] == str(python)
    assert node.diary("load")[0]["gpus"] == ["0"]
    assert "not installed in the worker's environment" in run.results["wrong_venv"]["summary"]


def test_a_tests_own_launcher_takes_the_place_of_the_flag(make_node):
    node = make_node()
    venv.create(node.folder / "other", symlinks=True)
    node.job("flagged")
    node.job("own", launcher="env SLURM_NTASKS=7 other/bin/python")
    run = node.pytest("--trtllm-launcher=env SLURM_NTASKS=5")
    assert run.statuses == {"flagged": "passed", "own": "passed"}, run
    flagged, own = (seen_by_worker(run, name) for name in ("flagged", "own"))
    assert (flagged["python"], flagged["environment"]["SLURM_NTASKS"]) == (sys.executable, "5")
    assert own["python"] == str(node.folder / "other/bin/python")
    assert own["environment"]["SLURM_NTASKS"] == "7"


def test_a_launcher_that_does_not_exist_is_named(make_node):
    node = make_node()
    node.job("lost")
    run = node.pytest("--trtllm-launcher=no-such-launcher -n 2", LOOPBACK)
    assert run.statuses == {"lost": "engine error"}
    assert "cannot start no-such-launcher" in run.results["lost"]["summary"]
    assert node.leftovers() == []


@pytest.mark.parametrize("flags", [(), ["--trtllm-address=10.0.0.1"]], ids=["by name", "given"])
def test_the_channel_crosses_hosts(make_node, flags):
    private = ["unshare", "--map-root-user", "--net", "--uts"]
    if not works(*private, "ip", "link", "add", "type", "veth"):
        pytest.skip("needs network namespaces, veth and `ip`")
    node = make_node()
    node.job("far")
    run = node.pytest(*flags, prefix=[*private, "sh", "-c", TWO_HOSTS, "sh"])
    assert run.statuses == {"far": "passed"}, run


def test_a_worker_leaves_the_step_that_runs_pytest_and_keeps_its_allocation(monkeypatch):
    job = {"SLURM_JOB_ID", "SLURM_NODELIST"}
    step = {"SLURM_STEP_ID", "SLURM_PROCID", "PMI_RANK"}
    for name in job | step:
        monkeypatch.setenv(name, "1")
    assert environment((), leased=False).keys() & (job | step) == job


def first_readable(sockets):
    return select.select(sockets, [], [], 60)[0][0]


def test_only_the_holder_of_the_ticket_gets_in():
    with ExitStack() as stack:
        door = stack.enter_context(closing(Listener(Settings())))
        ticket = json.loads(door.ticket())
        assert ticket["address"] == "127.0.0.1"
        admitted = stack.enter_context(ThreadPoolExecutor(1)).submit(door.admit, first_readable)

        def call(words):
            caller = socket.create_connection(("127.0.0.1", ticket["port"]), timeout=60)
            stack.enter_context(caller).sendall(words.encode())
            return caller

        silent, partial = call(""), call(ticket["worker"][:-1])
        assert call(ticket["parent"]).recv(1) == b""
        assert not admitted.done()
        worker = call(ticket["worker"])
        assert worker.recv(100).decode() == ticket["parent"]
        assert stack.enter_context(admitted.result()).getpeername() == worker.getsockname()
        assert silent.recv(1) == partial.recv(1) == b""


def listening_addresses():
    sockets = psutil.Process().net_connections("tcp")
    return {entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("words", ["env A=1 python", "taskset -c 0-3", "mpirun -n 2", "srun"])
def test_no_launcher_opens_the_network_before_a_worker_asks(words):
    before = listening_addresses()
    with closing(Listener(Settings(launcher=words.split()))):
        assert listening_addresses() - before <= {"127.0.0.1"}


@pytest.mark.parametrize(("host", "address"), [("same", "127.0.0.1"), ("other", "127.0.0.2")])
def test_only_a_worker_on_another_host_connects_over_the_network(
    tmp_path, monkeypatch, cold, host, address
):
    if host == "other":
        monkeypatch.setattr(socket, "gethostname", lambda: "where-pytest-runs")
    settings = Settings(cache=tmp_path, launcher=["env", "A=1"], address="127.0.0.2")
    worker = WorkerProcess(settings, None)
    try:
        assert worker.call("chosen_backend", "transformers", doing="starting") == "transformers"
        assert worker._connection.getsockname()[0] == address
    finally:
        worker.stop()


@pytest.mark.parametrize(
    ("words", "leaves"),
    [
        ("/opt/trtllm/bin/python", False),
        ("env -u LD_PRELOAD A=1 python", False),
        ("/usr/bin/taskset -c 0-3,8 nice -n 5", False),
        ("numactl --cpunodebind=0 python3.12", False),
        ("env A=1 srun --gpus 2", True),
        ("docker run IMAGE python3", True),
        ("./in-the-cluster.sh", True),
    ],
)
def test_which_launchers_may_leave_the_host(words, leaves):
    assert may_leave_host(words.split()) is leaves


@pytest.mark.parametrize(
    ("engine", "given", "expected"),
    [
        ("srun --ntasks {ranks}", "", "srun --ntasks {ranks}"),
        ("taskset -c 0", "", "taskset -c 0"),
        ("/opt/trtllm/bin/python", "", ""),
        ("docker run IMAGE python3", "", ""),
        ("env PYTHONPATH=/build", "", ""),
        ("srun --export=ALL,PYTHONPATH=/build", "", ""),
        ("srun", "/opt/oracle/bin/python", "/opt/oracle/bin/python"),
    ],
)
def test_the_oracle_shares_only_a_launcher_that_merely_places_it(engine, given, expected):
    settings = Settings(launcher=engine.split(), oracle_launcher=given.split())
    assert list(oracle_launcher(settings)) == expected.split()


def test_the_oracle_does_not_run_unasked_on_a_login_node(tmp_path, pythia):
    settings = Settings(cache=tmp_path, launcher=["srun", "/opt/trtllm/bin/python"])
    pool = Pool(settings, io.StringIO())
    pool.gpus = []
    with pytest.raises(ConfigError, match="--trtllm-oracle-launcher"), ExitStack() as workers:
        workers.enter_context(pool.oracle(models.deployment(pythia, device="auto")))


def test_a_worker_serves_only_the_pytest_that_started_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other, closing(Listener(Settings())) as door:
        ticket = json.loads(door.ticket()) | {"port": other.getsockname()[1]}
        (tmp_path / "ticket").write_text(json.dumps(ticket))
        command = [sys.executable, BOOT, "serve", tmp_path / "ticket"]
        other.settimeout(60)
        with subprocess.Popen(command, stderr=subprocess.PIPE) as worker, other.accept()[0] as line:
            line.sendall(b"0" * 64)
            assert b"is not the pytest that started this worker" in worker.communicate()[1]
