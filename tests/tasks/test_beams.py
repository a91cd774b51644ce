"""The beams suite on healthy engines, and on beams that are reordered without their cache."""

from dataclasses import replace
from pathlib import Path

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.precision import DTYPES, Precision
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.runner.flow import examine
from pytest_trtllm.tasks.beams import task as beams
from pytest_trtllm.tasks.task import JudgeInputs
from tests.support.bench import Bench


def tasks(**settings):
    return beams.from_config(Path(), **settings)


def rules(verdict):
    return [finding["rule"] for finding in verdict.data["findings"]]


@pytest.fixture(scope="module")
def on_t5(t5):
    """The first three of the bundled reference's searches."""
    bench = Bench(t5, tasks(widths=[2], searches=12)[0], name="t5-small")
    bench.task.requests = bench.task.requests[:3]
    bench.reference = replace(bench.reference, rows=bench.reference.rows[:3])
    return bench


@pytest.fixture(scope="module")
def on_pythia(pythia):
    return Bench(pythia, tasks(widths=[2], samples=3)[0])


def test_each_width_gets_its_own_engine_and_greedy_shares_the_users():
    found = [(t.name, t.spec_for(LLMSpec("m")).max_beam_width) for t in tasks(widths=[1, 3, 3])]
    assert found == [("short", 1), ("summarization", 1), ("beams-3-drift", 3), ("beams-3-rouge", 3)]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"widths": 2}, "give a list"),
        ({"widths": []}, "give a list"),
        ({"widths": [0]}, "a beam width is 0"),
        ({"samples": 99}, "there are 48 articles"),
        ({"samples": 4, "searches": 5}, "4 articles are taken; lower searches"),
        ({"length_penalty": "long"}, "length_penalty is 'long'"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(ConfigError, match=words):
        tasks(**settings)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_encoder_decoder_engine_passes(on_t5, dtype):
    verdict = on_t5.verdict(dtype=dtype)
    assert (verdict.status, verdict.data["scored"]) == ("passed", 3), verdict


def test_a_stale_cache_fails_an_encoder_decoder_engine(on_t5):
    verdict = on_t5.verdict("stale-beam-cache")
    assert (verdict.status, "the best should be" in str(verdict)) == ("regression", True), verdict


def test_a_model_that_only_ends_fails_the_best_beams_rouge(t5):
    bench = Bench(t5, tasks(widths=[2], max_new_tokens=12)[1], name="t5-small")
    llm = bench.engine()
    assert bench.judge(llm).status == "passed"

    def force_the_end(module, inputs, logits):
        logits[..., llm.info.end_ids[0]] += 100

    llm.engine.model.lm_head.register_forward_hook(force_the_end)
    verdict = bench.judge(llm)
    assert (verdict.status, verdict.gate) == ("regression", "paired"), verdict


def test_a_stale_cache_fails_a_decoder_only_engine(on_pythia):
    assert on_pythia.verdict().status == "passed"
    assert on_pythia.verdict("stale-beam-cache").status == "regression"


class Replay:
    """Gives an engine's outputs again, with each request's beams passed through `change`."""

    def __init__(self, llm, outputs, change=list, **info):
        self.info, self.decode = replace(llm.info, **info), llm.decode
        self.deployment = llm.deployment
        self.outputs = [replace(output, beams=change(output.beams)) for output in outputs]

    def generate(self, requests):
        return self.outputs


@pytest.fixture(scope="module")
def replay(on_pythia):
    llm = on_pythia.engine()
    outputs = llm.generate(on_pythia.task.requests)
    return lambda *change, **info: Replay(llm, outputs, *change, **info)


def shifted(by):
    return lambda found: [replace(b, cumulative_logprob=b.cumulative_logprob + by) for b in found]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda found: found[::-1], "not best first"),
        (lambda found: found[:1] * 2, "are the same"),
        (lambda found: [replace(b, token_ids=b.token_ids[1:]) for b in found], "has 3 tokens"),
        (shifted(float("nan")), "NaN"),
    ],
)
def test_malformed_beams_fail_and_the_fault_is_named(on_pythia, replay, change, words):
    verdict = on_pythia.judge(replay(change))
    assert (verdict.status, rules(verdict)) == ("regression", ["malformed"]), verdict
    assert words in verdict.summary


def test_totals_that_are_a_little_off_fail(on_pythia, replay):
    verdict = on_pythia.judge(replay(shifted(-0.05)))
    assert (verdict.status, rules(verdict)) == ("regression", ["over-margin"]), verdict


def test_a_quantised_engine_needs_a_baseline_and_is_then_held_to_it(on_pythia, replay):
    def engine(by):
        return replay(shifted(by), precision=Precision("float32", "int8"))

    baseline, first = on_pythia.accept(engine(-0.05))
    assert first.status == "inconclusive"
    assert on_pythia.judge(engine(-0.05), baseline).status == "passed"
    assert on_pythia.judge(engine(-0.2), baseline).status == "regression"
    assert on_pythia.accept(engine(-3.0))[0] is None


class Scrambling(Replay):
    """Gives beams that the oracle never met, for the requests that `is_hit` picks by row."""

    def __init__(self, llm, requests, outputs, is_hit):
        super().__init__(llm, outputs)
        self.requests, self.is_hit, self.batches = requests, is_hit, 0

    def generate(self, requests):
        self.batches += 1
        outputs = []
        for row, request in enumerate(requests):
            output = self.outputs[self.requests.index(request)]
            if self.is_hit(row, request):
                beams = [replace(b, token_ids=[t + 1 for t in b.token_ids]) for b in output.beams]
                output = replace(output, beams=beams)
            outputs.append(output)
        return outputs


def test_a_search_that_goes_astray_fails_if_that_follows_its_row(pythia):
    bench = Bench(pythia, tasks(widths=[2], samples=6)[0])
    llm, requests = bench.engine(), bench.task.requests
    outputs = llm.generate(requests)
    for is_moe in (False, True):
        llm.deployment = replace(
            llm.deployment, shape=replace(llm.deployment.shape, experts=8 * is_moe)
        )
        bad_row = bench.judge(Scrambling(llm, requests, outputs, lambda row, _: row == 5))
        assert (bad_row.status, bad_row.data["findings"][0]["rule"]) == ("regression", "bad-row")
        tied = Scrambling(llm, requests, outputs, lambda _, request: request == requests[5])
        assert bench.judge(tied).status == "passed"


@pytest.mark.parametrize(
    ("is_hit", "batches", "status"),
    [(lambda row, _: False, 1, "passed"), (lambda row, _: row == 2, 3, "inconclusive")],
)
def test_the_batch_is_rotated_only_while_a_row_is_suspect(on_pythia, is_hit, batches, status):
    llm, requests = on_pythia.engine(), on_pythia.task.requests
    engine = Scrambling(llm, requests, llm.generate(requests), is_hit)
    verdict = on_pythia.judge(engine)
    assert (engine.batches, verdict.status) == (batches, status), verdict


def test_an_engine_without_beams_is_inconclusive(on_pythia, replay):
    inputs = JudgeInputs(on_pythia.reference, None, 0.01)
    for task in tasks(widths=[2]):
        verdict = examine(replay(features=["token_ids"]), task, inputs).verdict()
        assert (verdict.status, rules(verdict)) == ("inconclusive", ["obstacle"])
        assert "beam_width" in verdict.summary
