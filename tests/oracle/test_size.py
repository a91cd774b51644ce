"""An oracle that streams its layers, works in blocks or resumes gives what a plain one does."""

from pathlib import Path

import pytest

from pytest_trtllm import Drift, OutputConfig, Request, SamplingConfig
from pytest_trtllm.backends.oracle import blockwise, offloading, reading, runs
from pytest_trtllm.backends.oracle import model as oracle_model
from pytest_trtllm.backends.oracle.backend import OracleBackend
from pytest_trtllm.backends.transformers.batch import Batch
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.runner.recording import NeededReference, prefetch_first_requests
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.drift import floors, signatures
from pytest_trtllm.tasks.drift.oracle_paths import oracle_logprobs
from pytest_trtllm.worker.journal import Journal
from tests.support import models
from tests.support.bench import LocalOracle

from ..backends.transformers.test_random_weights import NARROW, PROMPTS, synthesized

pytestmark = pytest.mark.slow
TASK = Drift(PROMPTS, max_new_tokens=8)
LAYERS = 3


@pytest.fixture(scope="module", params=["llama", "mixtral"])
def deployment(request, tmp_path_factory):
    config = {"model_type": request.param, "num_hidden_layers": LAYERS, "num_local_experts": 4}
    config = {n: v for n, v in config.items() if "experts" not in n or request.param == "mixtral"}
    return models.deployment(synthesized(tmp_path_factory.mktemp("model"), config | NARROW))


def oracle_of(deployment, dtypes=("bfloat16",), memory=None):
    oracle = LocalOracle(deployment, dtypes)
    oracle.backend = OracleBackend(deployment, memory)
    return oracle


def recorded(oracle):
    recording = TASK.record(oracle)
    reference = Reference(thaw(recording.rows), thaw(recording.facts), {})
    return signatures.record(oracle, TASK, reference, oracle.deployment.shape)


def counted(monkeypatch, owner, name):
    calls, own = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or own(*given))
    return calls


def _floor_and_probes(reference):
    floor = sum(sum(row["floors"]["bfloat16"]["top-k"]) for row in reference.rows)
    return floor, [row["probes"] for row in reference.signatures["rows"]]


def test_streamed_layers_are_shared_and_change_nothing(deployment, monkeypatch):
    whole = recorded(oracle_of(deployment))
    monkeypatch.setattr(offloading, "_RESERVE_SHARE", 1e3)
    loads = counted(monkeypatch, oracle_model, "load")
    brought = counted(monkeypatch, offloading.OffloadedModel, "_convert")
    streamed = recorded(oracle_of(deployment, memory=1))
    assert list(map(oracle_logprobs, streamed.rows)) == list(map(oracle_logprobs, whole.rows))
    floors, probes = zip(*map(_floor_and_probes, (whole, streamed)), strict=True)
    assert (floors[1], probes[1]) == (pytest.approx(floors[0], rel=0.2), probes[0])
    assert len(whole.signatures["numbers"]) >= 7
    # One decode, a read of each kind, and two passes each for a floor and for all the probes.
    passes = sum(layer is not None for _, layer in brought) / (LAYERS + 1)
    assert (len(loads), passes) == (1, 8 + 3 + 2 + 2)


def test_blocks_change_nothing(deployment, monkeypatch):
    whole = recorded(oracle_of(deployment, ["float32"]))
    monkeypatch.setattr(blockwise, "MAX_MLP_TOKENS", 5)
    monkeypatch.setattr(blockwise, "MAX_SCORES", 200)
    blocks = recorded(oracle_of(deployment, ["float32"]))
    for one, other in zip(whole.rows, blocks.rows, strict=True):
        assert oracle_logprobs(other)[-1] == pytest.approx(oracle_logprobs(one)[-1], abs=2e-4)
        assert max(other["floors"]["float32"]["top-k"]) < 100


def test_a_floor_that_is_added_later_is_the_same(deployment, monkeypatch):
    both = recorded(oracle_of(deployment, ["float16", "bfloat16"]))
    first = recorded(oracle_of(deployment, ["float16"]))
    generated = counted(monkeypatch, OracleBackend, "run")
    added = floors.with_added_floors(oracle := oracle_of(deployment), TASK, first)
    added = signatures.record(oracle, TASK, added, deployment.shape)
    assert (added.rows, added.signatures, generated) == (both.rows, both.signatures, [])
    assert first.checksum in added.checksums


def test_a_recording_resumes_at_the_batch_where_it_ended(deployment, tmp_path):
    whole, reports = recorded(oracle_of(deployment)), []

    def killed(*counts):
        reports.append(counts)
        if len(reports) == 24:
            raise KeyboardInterrupt

    oracle = oracle_of(deployment)
    oracle.jobs.journal, oracle.jobs.report = Journal(tmp_path), killed
    with pytest.raises(KeyboardInterrupt):
        recorded(oracle)
    oracle, later = oracle_of(deployment), []
    oracle.jobs.journal, oracle.jobs.report = Journal(tmp_path), lambda *c: later.append(c)
    resumed = recorded(oracle)
    assert (resumed.rows, resumed.signatures) == (whole.rows, whole.signatures)
    # It starts among the probes, of which some are done.
    assert (later[0][0] > 0, later[0][1]) == (True, reports[-1][1])


def greedy(steps, prompts=PROMPTS):
    sampling = SamplingConfig(max_new_tokens=steps, ignore_eos=True)
    return [Request(prompt, sampling, OutputConfig(logprobs=2)) for prompt in prompts]


def assert_same(outputs, expected):
    for one, other in zip(outputs, expected, strict=True):
        assert (one.token_ids, one.text) == (other.token_ids, other.text)
        assert [*one.logprobs] == [pytest.approx(dict(step), abs=2e-3) for step in other.logprobs]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_decode_resumes_within_its_batch(deployment, tmp_path, monkeypatch, dtype):
    requests, step = greedy(8, ["abc", "abcd"]), Batch.step
    whole = oracle_of(deployment).generate(requests, dtype)
    monkeypatch.setattr(runs, "SAVE_SECONDS", 0)
    monkeypatch.setattr(
        Batch, "step", lambda b, t: step(b, t) if b.steps < 5 else pytest.fail("killed")
    )
    (oracle := oracle_of(deployment)).jobs.journal = Journal(tmp_path)
    with pytest.raises(pytest.fail.Exception):
        oracle.generate(requests, dtype)
    steps = counted(monkeypatch, Batch, "step")
    (oracle := oracle_of(deployment)).jobs.journal = Journal(tmp_path)
    resumed = oracle.generate(requests, dtype)
    assert ([len(out.logprobs) for out in resumed], len(steps)) == ([8, 8], 1)
    assert [out.token_ids[:6] for out in resumed] == [out.token_ids[:6] for out in whole]
    if dtype == "float32":
        assert_same(resumed, whole)


def test_a_batch_is_padded_only_where_that_pays(deployment):
    engine = oracle_of(deployment)._loaded.engine
    asked = greedy(24, [[7] * n for n in (900, 30, 33, 600)]) + greedy(512, [[7] * 9, [7] * 20])
    for passes in (None, 2):
        groups = reading.batches(engine, list(map(engine.row, asked)), passes)
        lengths = [[len(row.tokens) for row in group] for group in groups]
        assert lengths[:3] == [[30, 33], [600], [900]]


@pytest.mark.parametrize(("room", "sizes"), [(0, [16] * 5), (30_000, [50, 30])])
def test_decoding_batches_grow_to_the_room_for_their_whole_outputs(deployment, room, sizes):
    engine = oracle_of(deployment)._loaded.engine
    rows = list(map(engine.row, greedy(100, [[7] * 500] * 80)))
    assert list(map(len, reading.batches(engine, rows, None, room))) == sizes
    assert (engine.max_batch_size, engine.max_num_tokens) == (32, 8192)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_generating_uses_that_room_and_a_noise_floor_does_not(deployment, monkeypatch, dtype):
    """A scored task generates in each dtype. A floor stands for an engine's usual batches."""
    monkeypatch.setattr(OracleBackend, "_decoding_room", 30_000)
    oracle, decodes = oracle_of(deployment), counted(monkeypatch, runs, "decode")
    requests = greedy(2, [[7, token] for token in range(40)])
    outputs = oracle.generate(requests, dtype)
    assert [len(live) for _, _, live, _ in decodes] == [40]
    decodes.clear()
    oracle.force_decode(requests, [output.token_ids for output in outputs], "bfloat16")
    assert [len(live) for _, _, live, _ in decodes] == [32, 8]


def test_a_path_that_circles_is_proposed_and_checked_in_one_pass(pythia, monkeypatch):
    oracle = oracle_of(models.deployment(pythia))
    requests = greedy(100, ["red green blue " * 9, "one two, " * 9])
    plain, steps = oracle._loaded.engine.run(requests), counted(monkeypatch, Batch, "step")
    assert_same(oracle.generate(requests), plain)
    assert len(steps) < 66


def test_a_wrong_proposal_changes_nothing(deployment, monkeypatch):
    def repeating(request, tokens):
        return tokens[-1:] * (request.sampling.max_new_tokens - len(tokens))

    plain = oracle_of(deployment).generate(greedy(8))
    monkeypatch.setattr(runs, "_proposal", repeating)
    reads = counted(monkeypatch, runs.Runs, "score")
    assert_same(oracle_of(deployment).generate(greedy(8)), plain)
    assert len(reads) == 4


def test_tasks_share_the_steps_of_their_decodes(deployment, monkeypatch):
    tasks = [Drift([prompt], max_new_tokens=8) for prompt in ("abc", "abd", "abe")]
    alone = [task.record(oracle_of(deployment, ())).rows[0]["ids"] for task in tasks]
    steps, oracle = counted(monkeypatch, Batch, "step"), oracle_of(deployment, ())
    prefetch_first_requests(oracle, [NeededReference(deployment, task, None, ()) for task in tasks])
    assert [task.record(oracle).rows[0]["ids"] for task in tasks] == alone
    assert len(steps) == 7


def test_weights_beyond_the_hosts_memory_stay_in_files(deployment):
    def held(oracle):
        lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
        files = [range(*(int(n, 16) for n in line[0].split("-"))) for line in lines if int(line[4])]
        matrices = (s.stored for slots in oracle._loaded.offloaded._weights.values() for s in slots)
        return {m.ndim for m in matrices if not any(m.data_ptr() in file for file in files)}

    roomy, tight = oracle_of(deployment), oracle_of(deployment, memory=1e-6)
    assert_same(tight.generate(greedy(3, ["abc"])), roomy.generate(greedy(3, ["abc"])))
    assert (3 in held(roomy), held(tight) - {1}) == (deployment.shape.is_moe, set())
    assert len(tight._loaded.offloaded.streamed) == LAYERS + 1
