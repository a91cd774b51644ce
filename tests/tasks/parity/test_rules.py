"""The rules of `parity`, on made-up engines whose noise and bias are known."""

import math
import random
from dataclasses import replace

import pytest

from pytest_trtllm.core.deployment import ModelShape
from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.llm import EngineInfo
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.tasks.parity import judging
from pytest_trtllm.tasks.parity.measure import Choice, EngineRun, Trace
from pytest_trtllm.tasks.parity.twins import COPYING, PROMPTS, Twins
from tests.support.bench import ALPHA

SHAPE = ModelShape(
    model_type="llama",
    layers=30,
    hidden_size=64,
    heads=8,
    kv_heads=8,
    head_dim=8,
    vocab_size=8,
    dtype="bfloat16",
)
BFLOAT16, FLOAT32 = Precision("bfloat16"), Precision("float32")
LOGITS = (2.0, 1.0, 0.5, 0.0, -1.0, -2.0)
PAIRS = [
    Twins(stage, f"{stage} {index}", Request("-"), ((), ()), (0,) * 16)
    for stage, count in ((PROMPTS, 4), (COPYING, 24))
    for index in range(count)
]


def choice(logits, top_k=5):
    total = math.log(sum(map(math.exp, logits)))
    token = logits.index(max(logits))
    kept = range(len(logits)) if top_k else [token]
    return Choice(token, {other: logits[other] - total for other in kept})


def engine(name, noise=0.05, bias=0.0, precision=BFLOAT16, top_k=5, lift=0.0):
    """Its `noise` is new in each twin, and its `bias` is the same in both.

    `lift` raises the top logit at every step.
    """
    draw, traces = random.Random(name), []
    for pair in PAIRS:
        biased = [[logit + draw.gauss(0, bias) for logit in LOGITS] for _ in pair.path]
        biased = [[first + lift, *others] for first, *others in biased]
        twins = [[[x + draw.gauss(0, noise) for x in step] for step in biased] for _ in range(2)]
        traces.append(tuple(Trace([choice(step, top_k) for step in steps]) for steps in twins))
    info = EngineInfo(
        backend="made-up",
        device="none",
        precision=precision,
        features=["logprobs"],
        max_logprobs=top_k,
    )
    return EngineRun(name, info, traces)


def changed(run, change, pairs=(20,)):
    """Return the run with `change` applied to the first twin's trace of these pairs."""
    traces = [(change(a), b) if n in pairs else (a, b) for n, (a, b) in enumerate(run.traces)]
    return replace(run, traces=traces)


def with_step(step):
    return lambda trace: Trace([step, *trace.choices[1:]])


def verdict_on(new, old=None, shape=SHAPE, pairs=PAIRS, **fields):
    run = judging.ParityRun(pairs, (new, old or engine("old")), **fields)
    return decide("parity", judging.judge(run, shape, ALPHA))


def outcome(*arguments, **fields):
    verdict = verdict_on(*arguments, **fields)
    return verdict.status, {finding["rule"] for finding in verdict.data["findings"]}


@pytest.mark.parametrize("top_k", [5, 0])
def test_a_bias_fails_where_a_larger_noise_passes(top_k):
    noisy = verdict_on(engine("new", noise=0.2, top_k=top_k))
    biased = verdict_on(engine("new", bias=0.12, top_k=top_k))
    assert (noisy.status, biased.status) == ("passed", "regression")
    assert noisy.data["distances"][COPYING]["drift"] > biased.data["distances"][COPYING]["drift"]
    # The bias is 74% of the variance, and weighting steps down shrinks the estimate a little.
    assert 0.5 < biased.data["distances"][COPYING]["systematic"] < 0.8


def test_a_shift_in_one_direction_takes_the_uncertainty_out_of_the_limit():
    healthy, slight, lifted = (verdict_on(engine("new", lift=lift)) for lift in (0, 0.03, 0.09))
    assert [verdict.status for verdict in (healthy, slight)] == ["passed", "passed"]
    assert lifted.status == "regression"
    assert healthy.limit > slight.limit == pytest.approx(0.25 + 0.5 / SHAPE.layers)


def test_a_negligible_bias_passes_under_the_limit_that_is_shown():
    old = engine("old", noise=0.001)
    slight, larger = (verdict_on(engine("new", 0.001, bias), old) for bias in (0.002, 0.02))
    assert (slight.status, larger.status) == ("passed", "regression")
    assert 0.5 < slight.measured < slight.limit
    assert larger.measured > larger.limit


def test_identical_engines_say_so_with_a_notice_if_nothing_tells_them_apart():
    old = engine("old")
    twin = verdict_on(replace(old, name="new"))
    assert (twin.status, twin.summary) == ("passed", "new and old are identical on 896 tokens")
    assert twin.data["notices"]
    upgraded = replace(old, name="new", info=replace(old.info, versions={"engine": "2"}))
    assert "notices" not in verdict_on(upgraded).data


def test_identical_engines_of_different_precisions_do_not_pass():
    old = engine("old")
    claimed = replace(old, info=replace(old.info, precision=Precision("bfloat16", "fp8")))
    assert outcome(claimed) == ("inconclusive", {"same-engine"})


def test_a_bias_between_differently_quantised_engines_is_no_regression():
    fp8 = Precision("bfloat16", "fp8")
    biased = engine("new", bias=0.15, precision=fp8)
    assert outcome(biased) == ("inconclusive", {"other-precision"})
    assert outcome(biased, engine("old", precision=fp8)) == ("regression", {"systematic"})


def test_float32_has_tighter_limits_but_ignores_a_negligible_bias():
    old = engine("old", noise=1e-6, precision=FLOAT32)
    statuses = [
        outcome(engine("new", noise, bias, FLOAT32), old)
        for noise, bias in ((1e-6, 0.001), (0.005, 0), (0.05, 0))
    ]
    expected = [("passed", set()), ("inconclusive", {"high-drift"}), ("regression", {"far-apart"})]
    assert statuses == expected


def test_noise_that_could_hide_a_fault_does_not_pass():
    assert outcome(engine("new", noise=0.45), shape=replace(SHAPE, experts=8))[0] == "inconclusive"
    rounded = engine("new", bias=0.08, precision=Precision("float16"))
    shallow = outcome(rounded, shape=replace(SHAPE, layers=1, dtype="float32"))
    assert shallow == ("inconclusive", {"unfailable"})


WRONG = choice([0.0, 0, 0, 0, 0, 9])


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (with_step(Choice(0, {0: math.nan})), "not-finite"),
        (with_step(choice(list(LOGITS))._replace(token=1)), "not-greedy"),
        (lambda trace: replace(trace, ends_early=True), "cut-short"),
        (lambda trace: Trace([WRONG] * 4), "outlier"),
        (with_step(WRONG), "wrong-token"),
    ],
)
def test_one_broken_request_fails_on_either_side(change, rule):
    broken = changed(engine("new"), change)
    assert outcome(broken) == outcome(engine("old"), broken) == ("regression", {rule})


def test_one_routing_flip_passes():
    assert outcome(changed(engine("new"), with_step(WRONG)), shape=replace(SHAPE, experts=8)) == (
        "passed",
        set(),
    )


def test_missing_logprobs_do_not_pass():
    blank = changed(engine("new"), lambda _: Trace([Choice(0, {})] * 16), range(16, 20))
    assert outcome(blank) == ("inconclusive", {"few-steps"})


def test_the_first_differing_token_is_named_unless_its_request_was_logged():
    new, texts = changed(engine("new"), with_step(WRONG), [3]), {0: " tide", 5: " secret"}
    shown = str(verdict_on(new, texts=texts))
    assert "first differ at token 0 of prompts 3: new has ' secret'" in shown
    logged = [replace(pair, source=Request("-", origin="log, line 1")) for pair in PAIRS]
    assert "secret" not in str(verdict_on(new, pairs=logged, texts=texts))


def test_a_noisy_healthy_engine_is_nearer_to_the_oracle_than_a_precise_broken_one():
    oracle = engine("oracle", noise=0, precision=FLOAT32)
    precise, broken = engine("new", noise=0.005), engine("new", noise=0.005, bias=0.03)
    nearer = [verdict_on(new, oracle=oracle).data.get("nearer") for new in (precise, broken)]
    assert nearer == ["new", "old"]
    assert "nearer" not in verdict_on(engine("new"), oracle=oracle).data
