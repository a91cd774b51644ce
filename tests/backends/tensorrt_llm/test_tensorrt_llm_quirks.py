"""What one release or flow gets wrong or spells differently, and how the backend steps round it."""

import os

import pytest

from pytest_trtllm.backends.standalone.llm_api import as_config_object
from pytest_trtllm.core.errors import Unsupported
from tests.conformance.checks import (
    STORY,
    ask,
    assert_beams,
    assert_greedy,
    run,
)
from tests.standin.fixtures import load, native, phi, release  # noqa: F401 - fixtures

# ruff: noqa: F811 - a fixture is used by its name
FLOWS = [*((name, "pytorch") for name in ("1.0", "1.2", "1.3", "1.4")), ("1.2", "engine")]


def test_the_library_does_not_take_itself_for_a_rank_of_the_job_that_runs_pytest(load, monkeypatch):
    job = ("SLURM_NODELIST", "SLURM_STEP_ID", "OMPI_MCA_ess", "UCX_TLS")
    monkeypatch.setattr(os, "environ", {**os.environ, **dict.fromkeys(job, "0")})
    load("1.3")
    assert not os.environ.keys() & job


def test_outside_a_job_the_users_mpi_settings_stay(load, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], "OMPI_ALLOW_RUN_AS_ROOT": "1"})
    load("1.3")
    assert os.environ["OMPI_ALLOW_RUN_AS_ROOT"] == "1"


@pytest.mark.parametrize(("name", "flow"), FLOWS)
def test_a_pipeline_is_asked_for_logprobs_only_where_it_survives_that(load, name, flow):
    llm, scores = load(name, flow=flow, pp=2), name >= "1.3" or flow == "engine"
    assert native(llm).args.pipeline_parallel_size == 2
    assert ("logprobs" in llm.info.features) == scores
    assert any("pipeline" in note for note in llm.info.notes) != scores
    assert_greedy(llm, run(llm))


def test_a_pipeline_before_1_3_gives_its_beams_without_totals(load):
    output = run(load("1.2", pp=2, max_beam_width=2), beam_width=2)
    assert [beam.cumulative_logprob for beam in output.beams] == [None, None]


def test_context_logits_are_asked_for_no_faster_than_they_fit(load, phi, monkeypatch):
    llm = load("1.3", phi, options={"kv_cache_config": {"enable_block_reuse": False}})
    # Both sides count with a vocabulary for which these prompts would take 3 GiB.
    for sizes in (llm.deployment.shape, native(llm).network.config):
        monkeypatch.setitem(vars(sizes), "vocab_size", 1 << 22)
    prompts = [(7 + n,) * 10 for n in range(10)]
    outputs = llm.generate([ask(p, max_new_tokens=1, prompt_logprobs=0) for p in prompts])
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert {len(output.prompt_logprobs) for output in outputs} == {9}


def test_other_requests_are_all_in_flight_at_once(load, monkeypatch):
    llm, batches = load("1.2", flow="engine"), []
    monkeypatch.setattr(native(llm), "_check_batch", lambda jobs: batches.append(len(jobs)))
    llm.generate([ask([7] * 300, max_new_tokens=1, logprobs=0)] * 10)
    assert batches[0] == 10


def test_min_length_is_refused_where_it_would_count_the_prompt(load):
    with pytest.raises(Unsupported, match=r"min_length.*sampler_type: TRTLLMSampler"):
        run(load("1.2"), min_length=3)


@pytest.mark.parametrize(("name", "flow"), FLOWS)
def test_beams_come_with_their_totals(load, name, flow):
    llm = load(name, flow=flow, max_beam_width=2)
    for output in llm.generate([ask(prompt, beam_width=2) for prompt in (STORY, "The")]):
        assert_beams(llm, output, 2)
        assert not output.logprobs


@pytest.mark.parametrize("spelling", ["DraftTarget", "Draft_Target"])
@pytest.mark.parametrize("name", ["1.0", "1.2", "1.3"])
def test_a_draft_model_keeps_its_logprobs_before_1_3(load, name, spelling):
    draft = {"decoding_type": spelling, "max_draft_len": 3}
    llm = load(name, options={"speculative_config": draft})
    config = native(llm).args.speculative_config
    assert (config.decoding_type, config.max_draft_len) == ("Draft_Target", 3)
    assert as_config_object("speculative_config", draft) == config, (
        "a reproducing script makes the same"
    )
    assert ("logprobs" in llm.info.features) == (name != "1.3")


@pytest.mark.parametrize(("version", "steps"), [("1.0", None), ("1.3", 5)])
def test_steps_are_told_from_1_2(load, version, steps):
    assert run(load(version), max_new_tokens=5, ignore_eos=True).steps == steps
