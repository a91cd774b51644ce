"""What TensorRT-LLM's workers do differently from what the LLM's arguments say."""

import pytest

from pytest_trtllm.core.deployment import Gpu
from pytest_trtllm.core.errors import EngineError, Unsupported
from tests.conformance.checks import STORY, ask, assert_scores, run, true_rows
from tests.standin.fixtures import load, native, release, variant  # noqa: F401 - fixtures
from tests.tasks.workloads.cache_rigs import short

# ruff: noqa: F811 - a fixture is used by its name
POSTPROCESSING = {"num_postprocess_workers": 4}
LOGITS = {"generation_logits", "context_logits", "prompt_logprobs"}
HOPPER = Gpu(id="0", name="Stand-in", memory=80, sm=90)


@pytest.mark.parametrize("name", ["1.2", "1.4"])
def test_postprocessing_workers_stay_on_and_give_text(load, name):
    llm = load(name, options=POSTPROCESSING)
    output = run(llm, logprobs=5)
    assert native(llm).args.num_postprocess_workers == 4
    assert output.text == llm.decode(output.token_ids) != ""
    assert not {*LOGITS, "cached_tokens"} & set(llm.info.features)
    assert (output.cached_tokens, output.steps) == (None, None)


def test_the_users_tokenizer_folder_for_postprocessing_is_kept(load, pythia):
    folder = f"{pythia}/"
    llm = load("1.4", options={**POSTPROCESSING, "postprocess_tokenizer_dir": folder})
    assert native(llm).args.postprocess_tokenizer_dir == folder


def test_beams_are_refused_where_postprocessing_returns_only_one(load):
    with pytest.raises(Unsupported, match="num_postprocess_workers"):
        run(load("1.4", max_beam_width=2, options=POSTPROCESSING), beam_width=2)


@pytest.mark.parametrize("name", ["1.0", "1.2"])
def test_block_reuse_that_the_worker_switched_off_is_not_claimed(load, name):
    llm = load(name, options={"attn_backend": "FLASHINFER"})
    assert native(llm).args.kv_cache_config.enable_block_reuse
    assert "cached_tokens" not in llm.info.features
    for _ in range(2):
        assert len(run(llm, [7] * 40, max_new_tokens=1, prompt_logprobs=0).prompt_logprobs) == 39


def test_a_cached_prompt_is_scored_in_full_with_block_reuse_left_on(load):
    llm, prompt = load("1.4"), [7] * 40
    run(llm, prompt, max_new_tokens=1)
    for _ in range(2):
        scored = run(llm, prompt, max_new_tokens=1, prompt_logprobs=0)
        assert (len(scored.prompt_logprobs), scored.cached_tokens) == (39, 0)
    assert run(llm, prompt, max_new_tokens=1).cached_tokens == 32


def test_a_forced_request_that_is_recomputed_stays_on_its_tokens(load):
    options = {
        "kv_cache_config": {"max_tokens": 32},
        "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
    }
    llm, prompt = load("1.3", options=options), STORY * 4
    # The stand-in recomputes the second request at step 4, which is its own choice too.
    forced = [*run(llm, prompt).token_ids, 5, 6, 7]
    request = ask(prompt, forced=forced, max_new_tokens=9, logprobs=5, ignore_eos=True)
    _, output = llm.generate([request, request])
    assert list(output.token_ids[:8]) == forced
    assert output.token_ids[8] == true_rows(llm, output)[8].argmax()
    assert output.text == llm.decode(output.token_ids)
    assert_scores(llm, output.logprobs[:5], true_rows(llm, output)[:5], forced[:5], 5)


def test_stop_words_hold_where_ignore_eos_clears_them(load):
    llm = load("1.4")
    tokens = run(llm).token_ids
    output = run(llm, ignore_eos=True, stop_words=[llm.decode(tokens[2:3])])
    assert (output.token_ids, output.finish_reason) == (tokens[:3], "stop")


def test_the_end_token_holds_where_ignore_eos_clears_stop_tokens(load):
    llm = load("1.3rc24", options={"sampler_type": "TRTLLMSampler"})
    tokens = run(llm).token_ids
    output = run(llm, end_id=tokens[2], generation_logits=True)
    assert (output.token_ids, output.finish_reason) == (tokens[:3], "stop")
    assert (output.text, len(output.beams[0].generation_logits)) == (llm.decode(tokens[:2]), 3)


@pytest.mark.parametrize("name", ["1.3", "1.4"])
def test_an_option_that_upstream_removed_but_still_accepts_is_passed_on(load, name):
    assert "seed" in load(name, options={"sampler_type": "TorchSampler"}).info.features
    with pytest.raises(EngineError, match="TRTLLMSampler"):
        load(name, options={"sampler_type": "TRTLLMSampler"})


@pytest.mark.parametrize(("name", "penalties"), [("1.3rc23", False), ("1.3rc24", True)])
def test_late_candidates_of_1_3_use_the_torch_sampler_for_beams_too(load, name, penalties):
    assert ("repetition_penalty" in load(name).info.features) == penalties
    beam_features = set(load(name, max_beam_width=2).info.features)
    assert beam_features & {"beam_width", "length_penalty", "repetition_penalty"} == {"beam_width"}


def test_latent_attention_is_judged_by_its_own_block_size(load, pythia, tmp_path):
    latent = variant(pythia, tmp_path / "mla", config={"kv_lora_rank": 512, "qk_rope_head_dim": 64})
    assert load("1.4", latent, kv_cache_dtype="nvfp4").info.tokens_per_block == 128
    llm = load("1.2", latent, gpus=[HOPPER])
    assert llm.info.tokens_per_block == 64
    verdict = short().judge(llm)
    assert verdict.status == "passed", verdict
    assert "for blocks of 64" in str(verdict)
