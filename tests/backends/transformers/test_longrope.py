"""LongRoPE changes its factors at the original context length, whatever else is in the batch."""

import json

import pytest

from pytest_trtllm import OutputConfig, Request, SamplingConfig
from pytest_trtllm.tasks.workloads.long import Long
from pytest_trtllm.tasks.workloads.ragged import Ragged
from pytest_trtllm.tasks.workloads.unbroken import UnbrokenDecode
from tests.support import models
from tests.support.bench import Bench, LocalOracle

from .test_random_weights import synthesized

pytestmark = pytest.mark.slow

SWITCH, STEPS = 48, 6
# These end below the boundary and on it, cross it, and start beyond it. They share a prefix.
LENGTHS = (5, SWITCH - STEPS + 1, SWITCH - STEPS + 2, SWITCH - 2, SWITCH, SWITCH + 1, SWITCH + 9)
REQUESTS = [
    Request(
        [7 * position % 250 for position in range(length)],
        SamplingConfig(max_new_tokens=STEPS, ignore_eos=True),
        OutputConfig(logprobs=1),
    )
    for length in LENGTHS
]


@pytest.fixture(scope="module")
def phi3(shared, tmp_path_factory):
    config = json.loads((shared / "cases/phi3-longrope/tiny/config.json").read_text())
    config["original_max_position_embeddings"] = SWITCH
    return synthesized(tmp_path_factory.mktemp("phi3"), config)


@pytest.fixture(scope="module")
def uncached(phi3):
    """Return a function that gives each token's logprob from a plain pass over all before it."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(phi3).float().requires_grad_(False)

    def logprobs(prompt, tokens):
        sequences = [torch.tensor([[*prompt, *tokens[:step]]]) for step in range(len(tokens))]
        steps = [model(sequence).logits[0, -1].log_softmax(-1) for sequence in sequences]
        return [float(step[token]) for step, token in zip(steps, tokens, strict=True)]

    return logprobs


def chosen(tokens, steps):
    return [step[token] for token, step in zip(tokens, steps, strict=True)]


@pytest.mark.parametrize("options", [{}, {"kv_cache_config": {"tokens_per_block": 8}}])
def test_each_row_gets_the_logprobs_of_an_uncached_pass(phi3, uncached, options):
    outputs = models.engine(phi3, dtype="float32", options=options).generate(REQUESTS)
    for request, output in zip(REQUESTS, outputs, strict=True):
        expected = uncached(request.prompt, output.token_ids)
        assert chosen(output.token_ids, output.logprobs) == pytest.approx(expected, abs=1e-3)


def test_beams_cross_the_boundary_with_their_own_tokens(phi3, uncached):
    prompt = REQUESTS[3].prompt
    sampling = SamplingConfig(max_new_tokens=STEPS, ignore_eos=True, beam_width=3)
    engine = models.engine(phi3, dtype="float32", max_beam_width=3)
    [output] = engine.generate([Request(prompt, sampling)])
    expected = [sum(uncached(prompt, beam.token_ids)) for beam in output.beams]
    assert [beam.cumulative_logprob for beam in output.beams] == pytest.approx(expected, abs=1e-3)


def test_the_oracle_and_the_runs_of_its_noise_floor_do_too(phi3, uncached):
    oracle = LocalOracle(models.deployment(phi3, dtype="float32"))
    outputs = oracle.generate(REQUESTS)
    paths = [output.token_ids for output in outputs]
    runs = [[output.logprobs for output in outputs]]
    runs += oracle.force_decode(REQUESTS, paths, "float32").values()
    for request, path, *row_runs in zip(REQUESTS, paths, *runs, strict=True):
        expected = uncached(request.prompt, path)
        for steps in row_runs:
            assert chosen(path, steps) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("task", [Long(96), Ragged(80, 8)], ids=lambda task: task.name)
def test_a_healthy_engine_passes_and_a_fault_fails(phi3, task):
    bench = Bench(phi3, task, dtypes=("bfloat16",))
    verdict = bench.verdict(dtype="bfloat16")
    assert verdict.status == "passed", verdict
    assert bench.verdict("decode-position", dtype="bfloat16").status == "regression"


def test_a_decode_across_the_boundary_agrees_with_its_prefill(phi3):
    verdict = Bench(phi3, UnbrokenDecode(64, 128)).verdict()
    assert verdict.status == "passed", verdict
