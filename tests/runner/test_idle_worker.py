"""A worker is kept between the jobs of one model, and never at the cost of a GPU or of trust."""

import io
from contextlib import closing

import pytest

from pytest_trtllm.core.deployment import Gpu
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.sampling import OutputConfig, SamplingConfig
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.pool import idle, leases
from pytest_trtllm.pool.handles import WorkerOracle
from pytest_trtllm.runner.session import Session
from tests.support import models

pytestmark = pytest.mark.slow
GPUS = [Gpu(id="GPU-0", uuid="GPU-0", name="H100", memory=80, sm=90)]
SPEC = LLMSpec("one", backend="transformers")


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTLLM_TEST_LEASES", str(tmp_path / "leases"))
    monkeypatch.setattr(idle, "IDLE_SECONDS", 3600)
    with closing(Session(Settings(cache=tmp_path), io.StringIO())) as session:
        session.pool.gpus = GPUS
        yield session.pool


def file_job(pool, spec=SPEC):
    with pool.file_worker(spec) as process:
        return process


def is_gpu_free():
    lease = leases.acquire_if_free(GPUS, 1)
    if lease:
        lease.release()
    return lease is not None


def test_one_worker_serves_the_oracle_and_then_engines_but_never_the_oracle_again(pool, pythia):
    deployment = models.deployment(pythia, dtype="float32")
    requests = [Request("The ferry", SamplingConfig(max_new_tokens=2), OutputConfig(logprobs=5))]
    first, outputs = file_job(pool, deployment.spec), []
    for _ in range(2):
        with pool.oracle(deployment) as loaded:
            assert loaded.process is first
            outputs.append(WorkerOracle(loaded).generate(requests))
    assert outputs[0] == outputs[1]
    for dtype in ("float32", "bfloat16"):
        engine = pool.load(models.deployment(pythia, dtype=dtype))
        assert (engine.process, engine.info.precision.dtype) == (first, dtype)
        pool.release(keep=["the next test's engine"])
    assert file_job(pool, deployment.spec) is not first
    assert not first.alive


def test_another_model_gets_a_new_worker_and_the_gpu(pool):
    first = file_job(pool)
    second = file_job(pool, LLMSpec("other", backend="transformers"))
    assert (first.alive, second.alive, list(second.gpus)) == (False, True, GPUS)
    pool.release()
    assert not second.alive
    assert is_gpu_free()


def test_a_worker_whose_job_failed_is_not_kept(pool):
    with pytest.raises(ConfigError), pool.file_worker(SPEC) as process:
        raise ConfigError("a bad file")
    assert not process.alive


def test_an_idle_worker_soon_gives_up_its_gpu(pool, monkeypatch):
    monkeypatch.setattr(idle, "IDLE_SECONDS", 0)
    process = file_job(pool)
    leases.acquire(GPUS, 1).release()
    assert (list(process.gpus), process.alive) == (GPUS, False)


def test_files_are_compared_without_a_gpu_that_is_taken(pool):
    lease = leases.acquire(GPUS, 1)
    assert not file_job(pool).has_gpus
    lease.release()


def test_the_oracle_starts_ahead_only_beside_a_running_server(pool, pythia):
    pool.start_oracle_ahead(models.deployment(pythia, device="auto"))
    assert is_gpu_free()
    served = models.deployment(pythia, device="auto", backend="openai", url="http://127.0.0.1:1")
    pool.start_oracle_ahead(served)
    assert not is_gpu_free()
    assert list(file_job(pool, served.spec).gpus) == GPUS
