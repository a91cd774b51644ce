"""The backend leaves the engine's defaults alone, even where they are known to be wrong."""

import pytest

from pytest_trtllm.commands.bisect.features import features_of, with_only
from pytest_trtllm.core.errors import EngineError
from pytest_trtllm.core.generation import Adapter
from tests.conformance import truth
from tests.conformance.checks import assert_beams, run, true_rows
from tests.standin.fixtures import load, native, phi, release  # noqa: F401 - fixtures

# ruff: noqa: F811 - a fixture is used by its name
NO_GRAPHS = {"cuda_graph_config": None}
NO_SWAP = {"lora_config": {"swap_gate_up_proj_lora_b_weight": False}}


def serves_rightly(llm, folder, target):
    changes = truth.write_adapter(folder, llm.deployment.model_dir, 0, (target,))
    output = run(llm, adapter=Adapter(folder), logprobs=0)
    expected = truth.chosen(true_rows(llm, output, changes=changes), output.token_ids)
    actual = [step[token] for step, token in zip(output.logprobs, output.token_ids, strict=True)]
    return actual == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize(
    ("name", "fields", "target", "workaround"),
    [
        ("1.2", {}, "down_proj", "`cuda_graph_config: null`"),
        ("1.2", {"options": NO_GRAPHS}, "down_proj", None),
        ("1.3", {}, "down_proj", None),
        ("1.0", {"options": NO_GRAPHS}, "gate_up_proj", "`flow: engine`"),
        ("1.2", {"flow": "engine"}, "gate_up_proj", None),
        ("1.4", {}, "gate_up_proj", "`lora_config: {swap_gate_up_proj_lora_b_weight: false}`"),
        ("1.4", {"options": NO_SWAP}, "gate_up_proj", None),
    ],
)
def test_a_lora_bug_shows_and_is_named_until_the_user_works_around_it(
    load, phi, tmp_path, name, fields, target, workaround
):
    llm = load(name, phi, lora={"targets": [target]}, **fields)
    assert serves_rightly(llm, tmp_path / "adapter", target) == (workaround is None)
    if workaround:
        [issue] = llm.info.known_issues
        assert workaround in issue
    else:
        assert not llm.info.known_issues


@pytest.mark.parametrize("name", ["1.0rc4", "1.0"])
def test_beams_run_with_cuda_graphs_and_the_overlap_scheduler(load, name):
    llm = load(name, max_beam_width=2)
    args = native(llm).args
    assert args.cuda_graph_config is not None
    assert not args.disable_overlap_scheduler
    assert len(llm.info.known_issues) == (name == "1.0rc4")
    assert any("enable_trtllm_sampler" in line for line in llm.info.adjustments)


def test_the_workaround_for_beams_works_and_an_engine_error_names_it(load):
    llm = load("1.0rc4", max_beam_width=2)
    with pytest.raises(AssertionError):
        assert_beams(llm, run(llm, beam_width=2), 2)
    native(llm).dead = "not implemented"
    with pytest.raises(EngineError, match="`disable_overlap_scheduler: true`"):
        run(llm, beam_width=2)
    llm = load("1.0rc4", max_beam_width=2, options={**NO_GRAPHS, "disable_overlap_scheduler": True})
    assert_beams(llm, run(llm, beam_width=2), 2)
    assert not llm.info.known_issues


def test_an_encoder_decoder_model_gets_only_the_option_that_it_cannot_load_without(load, t5):
    llm = load("1.3", t5, max_beam_width=2)
    assert llm.info.settings["kv_cache_config"] == {"cross_kv_cache_fraction": 0.5}
    assert "cross_kv_cache_fraction" in llm.info.adjustments[0]


@pytest.mark.parametrize("name", ["1.2", "1.4"])
def test_bisect_switches_off_cache_manager_v2_where_the_release_has_it(load, name):
    llm = load(name)
    features, _ = features_of(llm.deployment, llm.info)
    assert ("cache manager V2" in [feature.name for feature in features]) == (name == "1.4")
    assert native(llm).cache.is_v2 == (name == "1.4")
    all_off = with_only(llm.spec, features, [])
    assert not native(load(name, options=all_off.options)).cache.is_v2


def test_an_option_that_the_user_set_is_no_adjustment(load):
    llm = load("1.0", max_beam_width=2, dtype="auto", options={"enable_trtllm_sampler": True})
    assert not any("enable_trtllm_sampler" in line for line in llm.info.adjustments)
