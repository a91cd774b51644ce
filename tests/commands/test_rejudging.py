"""`pytest-trtllm report` with other limits."""

import json
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_trtllm import cli
from pytest_trtllm.commands import rejudging
from pytest_trtllm.core.llm import EngineInfo
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.core.statistics.export import ExportCostStats
from pytest_trtllm.core.verdict import Result
from pytest_trtllm.gates import checklist
from pytest_trtllm.gates.paired import Metric
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.report.results import RunResults
from pytest_trtllm.runner.flow import examine
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.benchmarks import perplexity
from pytest_trtllm.tasks.benchmarks.scored import Item, ScoredTask
from pytest_trtllm.tasks.similarity import rules as similarity
from pytest_trtllm.tasks.task import JudgeInputs
from tests.report.samples import drifted, result_of, run_of, texts
from tests.support.bench import Bench
from tests.support.drifts import judge, noisy, request
from tests.support.models import ROOT

LOOSEST = {"margin": 50.0, "far_out": 1000.0, "threshold": 0.001, "budget": 30.0}


def again(result, **limits):
    """Through JSON, as it would go."""
    stored = RunResults.from_stored(json.loads(run_of(result).to_json()))
    return rejudging.judge_again(stored, limits).results[0]


def of_format_1(verdict, basis, fixed=None, name="a", **fields):
    data = {key: value for key, value in verdict.data.items() if key != "findings"}
    made = {"decided_by": basis} if basis else {}
    return result_of(verdict, name, data={**data, "fixed": fixed}, provenance=made, **fields)


class Marks(ScoredTask):
    """It is its own engine, whose answer to a request is a score."""

    metrics = (Metric("marks"),)

    def __init__(self, after, budget, tokens=10, quantization=None):
        super().__init__("marks", budget)
        self.items = [Item(f"q{n}", score, None) for n, score in enumerate(after)]
        self.tokens = tokens
        precision = Precision("float16", quantization)
        self.info = EngineInfo(backend="", device="", precision=precision, features=["token_ids"])
        self.deployment = SimpleNamespace(weights_dir="none", shape=None)

    def bind(self, context):
        return self

    def generate(self, requests):
        return [SimpleNamespace(token_ids=range(self.tokens))] * len(requests)

    def score(self, item, output):
        return [item.request]

    def result(self):
        rows = [{"id": item.id, "scores": [60.0], "tokens": 10} for item in self.items]
        inputs = JudgeInputs(Reference(rows, {"healthy_loss": {}}, {}), None, 0.001)
        return result_of(examine(self, self, inputs).verdict())


def marks(count, drop):
    generator = random.Random(count)
    return [60 - drop + generator.uniform(-9, 9) for _ in range(count)]


BUDGETS = st.sampled_from([0.0, 2.0, 6.0, "5%", "20%"])


@settings(max_examples=40)
@given(st.sampled_from([40, 130]), st.integers(0, 9), st.sampled_from([10, 20]), BUDGETS, BUDGETS)
def test_scores_get_the_verdict_of_a_run_with_that_budget(count, drop, tokens, first, second):
    stored, real = (Marks(marks(count, drop), b, tokens).result() for b in (first, second))
    found = again(stored, budget=second)
    if stored.gate == "length" or len(stored.data["after"]) < len(real.data["after"]):
        assert found.status == "regression"
    else:
        assert (found.status, found.summary) == (real.status, real.summary)


WORDS = st.text("ab ", max_size=8)
SAMPLE = st.builds(
    similarity.SimilaritySample,
    st.just("s"),
    WORDS,
    WORDS,
    st.lists(WORDS, max_size=1),
    st.none() | WORDS,
)


@given(st.lists(st.tuples(SAMPLE, st.none() | SAMPLE), max_size=3), st.floats(0.1, 1))
def test_texts_get_the_verdict_of_a_run_with_that_threshold(pairs, threshold):
    samples = [replace(sample, otherwise=other) for sample, other in pairs]
    found = again(
        result_of(decide("similarity", similarity.judge(samples, 0.8))), threshold=threshold
    )
    real = decide("similarity", similarity.judge(samples, threshold))
    assert (found.status, found.summary, found.measured) == (
        real.status,
        real.summary,
        real.measured,
    )


def test_drift_goes_either_way():
    assert again(result_of(drifted(2)), margin=3.0).status == "passed"
    assert again(result_of(drifted(6)), margin=9.0).status == "regression"
    assert again(result_of(drifted(6)), margin=9.0, far_out=9.0).status == "passed"
    assert again(result_of(drifted(1.15)), margin=1.05).status == "regression"
    recorded = replace(result_of(drifted(1.15)), status="recorded")
    assert [again(recorded, margin=m).status for m in (2.0, 1.05)] == ["recorded", "regression"]


def test_a_lone_outlier_goes_by_its_own_limit():
    lone = result_of(judge([*noisy(1), request(8)]))
    assert again(lone, margin=20.0).status == "regression"
    assert again(lone, far_out=20.0).status == "passed"


@pytest.mark.parametrize(
    "verdict", [judge([request(2, crossings=0)] * 24), judge(noisy(2), missed="nothing was reused")]
)
def test_no_limit_excuses_too_little_evidence(verdict):
    found = again(result_of(verdict), margin=3.0)
    assert (verdict.status, found.status) == ("regression", "inconclusive")


def test_a_gate_of_format_1_goes_either_way():
    assert again(of_format_1(drifted(2), "gate"), margin=3.0).status == "passed"
    assert again(of_format_1(drifted(1.15), "task"), margin=1.05).status == "regression"


def test_a_budget_for_perplexity_is_in_its_own_points(pythia):
    def verdict(budget):
        settings = {"file": "LICENSE", "samples": 16, "max_prompt_tokens": 8, "budget": budget}
        return Bench(pythia, perplexity.Perplexity(ROOT, **settings)).verdict()

    assert again(result_of(verdict(None)), budget=3.0).summary == verdict(3.0).summary


UNEXCUSED = {
    "NaN logprobs": lambda: result_of(drifted(1, logprob=math.nan)),
    "NaN scores": lambda: Marks([math.nan] * 40, 0).result(),
    "no output": lambda: result_of(texts("words", "")),
    "length": lambda: Marks(marks(40, 0), 0, tokens=20).result(),
    "length behind a drop": lambda: Marks(marks(40, 9), 0, tokens=20).result(),
    "early stop": lambda: Marks(marks(300, 9), 0).result(),
    "no baseline": lambda: Marks(marks(40, 0), None, quantization="fp8").result(),
    "condition unmet": lambda: result_of(drifted(1, missed="nothing was reused")),
    "not accepted": lambda: result_of(drifted(2), data={**drifted(2).data, "accepting": True}),
    "format 1, condition not looked at": lambda: of_format_1(drifted(2), "task"),
    "format 1, condition unmet": lambda: of_format_1(drifted(1), "task", status="inconclusive"),
    "format 1, too few steps": lambda: of_format_1(
        drifted(1), "gate", ["inconclusive", "only 9 steps"], status="inconclusive"
    ),
    "format 1, not accepted": lambda: of_format_1(drifted(2), "accept"),
    "format 1, without provenance": lambda: of_format_1(drifted(2), None),
    "no ratios": lambda: result_of(drifted(2), data={"ratios": 3}),
    "no stages": lambda: result_of(drifted(2), data={"stages": 1}),
    "damaged": lambda: replace(result_of(texts("abc", "abd")), data={"measures": 3}),
    "checklist": lambda: result_of(
        decide("text", checklist.judge({"eos": checklist.SubCheck("broken", "")}))
    ),
    "engine error": lambda: Result(status="engine error"),
}


@pytest.mark.parametrize("name", UNEXCUSED)
def test_a_hard_failure_never_turns_green(name):
    result = UNEXCUSED[name]()
    assert run_of(result).has_failing_result
    assert again(result, **LOOSEST).status == result.status


@pytest.mark.parametrize("status", ["passed", "recorded"])
def test_a_pass_that_cannot_be_judged_again_is_no_pass(status):
    assert again(result_of(drifted(1), data={}, status=status), margin=1.1).status == "inconclusive"


def test_the_drift_of_a_speculation_check_is_judged_again():
    result = result_of(drifted(1.15), gate="speculation")
    assert [again(result, margin=m).status for m in (2.0, 1.05)] == ["passed", "regression"]


def test_beams_and_an_exports_cost_do_not_pass_over_a_tighter_limit():
    searches = Result(status="passed", gate="beams", measured=1.2)
    assert [again(searches, margin=m).status for m in (1.3, 1.1)] == ["passed", "inconclusive"]
    stats = ExportCostStats(tokens=1024, kl=0.1, top1=0.9, before=20.0, after=22.0, limit=None)
    cost = Result(status="passed", gate="export-cost", data=stats.to_data())
    assert [again(cost, budget=b).status for b in ("11%", "9%")] == ["passed", "inconclusive"]


def test_the_command_tells_what_changed_and_marks_what_it_writes(project, capsys):
    results = (
        result_of(drifted(2), "a"),
        of_format_1(drifted(2), "task", name="b"),
        result_of(texts("x", "x"), "c"),
    )
    source = project.write("run/results.json", run_of(*results).to_json())
    light = "import sys; from pytest_trtllm import cli; cli.main(); print('torch' in sys.modules)"
    outcome = project.python(
        "-c", light, "report", "run", "--margin=3", "--budget=1%", "--output=report"
    )
    assert outcome.statuses == ["passed", "regression", "passed"], outcome
    assert outcome.report["limits"] == {"margin": 3, "budget": "1%"}
    for line in (
        "1 of 3 results; 1 changed, and 1 could not be judged again",
        "Changed: a, from regression to passed.",
        "Not judged again: b is regression, as only a run can show",
        "No result is of the paired gate",
        "1 job for 3 planned tests. The whole run FAILED with --margin 3.0 --budget 1%.\nFalse",
    ):
        assert line in outcome.text
    written = project.folder / "report"
    for name in ("report.html", "summary.md"):
        text = (written / name).read_text(encoding="utf-8")
        assert "(judged again)" in text
        assert "--margin 3.0 --budget 1%" in text
    assert cli.main(["report", str(written), "--margin=9"]) == 4
    assert "already judged again" in capsys.readouterr().err
    assert cli.main(["report", str(written), str(source)]) == 1
    assert "Different limits" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flag",
    ["--margin=nan", "--margin=0", "--far-out=inf", "--threshold=0", "--budget=-1", "--budget=x"],
)
def test_a_wrong_limit_is_refused(project, capsys, flag):
    source = project.write("results.json", run_of(result_of(drifted(2))).to_json())
    assert cli.main(["report", str(source), flag]) == 4
    assert f"{flag.partition('=')[0]} is " in capsys.readouterr().err


def test_an_abbreviated_flag_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["report", str(tmp_path), "--marg=3"])
    assert "unrecognized arguments: --marg=3" in capsys.readouterr().err
