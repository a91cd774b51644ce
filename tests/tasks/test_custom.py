"""Users' own tasks, and through them what every scored task shares."""

import json
import re
from dataclasses import replace

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.benchmarks.custom import Benchmark
from pytest_trtllm.tasks.benchmarks.scored import judge_again
from pytest_trtllm.tasks.benchmarks.scorers import built_in, fingerprint, loaded
from tests.support.bench import Bench

from .pupil import SCORER, SUMS, write_lines


class Watched:
    """A real engine, with each output passed through `change`."""

    def __init__(self, engine, change=lambda beam: beam):
        self.engine, self.change, self.info, self.asked = engine, change, engine.info, 0
        self.deployment = engine.deployment

    def generate(self, requests):
        self.asked += len(requests)
        outputs = self.engine.generate(requests)
        return [replace(out, beams=[self.change(out.beams[0])]) for out in outputs]


def bench_of(pupil, rows=SUMS, scorer="number", **settings):
    return Bench(pupil, Benchmark(rows, scorer, max_new_tokens=4, **settings))


@pytest.fixture(scope="module")
def large(pupil):
    """Sorted, with 100 rows first that the model gets wrong and so no fault can spoil."""
    return bench_of(pupil, [{**SUMS[1], "answer": -1}] * 100 + SUMS[:32] * 14)


def test_a_file_and_a_scorer_beside_the_config_make_a_task_that_can_fail(pupil, tmp_path):
    write_lines(tmp_path / "pears.jsonl", SUMS)
    (tmp_path / "marks.py").write_text(SCORER)
    settings = {"file": "pears.jsonl", "scorer": "marks:doubled", "max_new_tokens": 4}
    bench = Bench(pupil, *suites.tasks("custom", settings, tmp_path))
    assert bench.task.name == "custom-pears"
    assert bench.verdict().status == "passed"
    assert bench.verdict("lost-head").status == "regression"
    assert "pears" not in json.dumps([bench.reference.rows, bench.reference.facts])
    before = bench.task.identity()["scorer"]
    (tmp_path / "other.py").write_text(SCORER.replace("==", "!="))
    (edited,) = suites.tasks("custom", {**settings, "scorer": "other.py:doubled"}, tmp_path)
    assert Bench(pupil, edited).task.identity()["scorer"] != before


def test_a_clear_regression_stops_at_the_first_look_even_in_a_sorted_file(large):
    llm = Watched(large.engine("lost-head"))
    verdict = large.judge(llm)
    assert (verdict.status, llm.asked) == ("regression", 64)
    assert (len(verdict.data["after"]), verdict.data["samples"]) == (64, 548)
    assert any("64 of 548" in line for line in verdict.details)


def test_a_pass_and_an_acceptance_take_every_sample(large):
    healthy, broken = Watched(large.engine()), Watched(large.engine("lost-head"))
    passed, (baseline, accepted) = large.judge(healthy), large.accept(broken, "a reason")
    assert (passed.status, healthy.asked, broken.asked) == ("passed", 548, 548)
    assert [row["id"] for row in baseline.rows] == [str(n) for n in range(548)]
    assert accepted.status == "regression"


@pytest.mark.parametrize(
    ("budget", "status"),
    [
        (None, "regression"),
        ("2%", "regression"),
        (20, "inconclusive"),
        (25, "passed"),
        ("30%", "passed"),
    ],
)
def test_a_budget_allows_a_loss(large, monkeypatch, budget, status):
    monkeypatch.setattr(large.task, "budget", budget)
    llm = Watched(large.engine(), lambda beam: replace(beam, text=beam.text.replace("6", "7")))
    verdict = large.judge(llm)
    assert verdict.status == status
    if budget == "30%":
        assert verdict.data["budget"] == pytest.approx(30 * 448 / 548)


def test_right_answers_that_never_end_fail_on_length(pupil):
    bench = bench_of(pupil)
    llm = Watched(bench.engine(), lambda beam: replace(beam, token_ids=beam.token_ids * 2))
    verdict = bench.judge(llm)
    assert (verdict.status, verdict.gate) == ("regression", "length")


def test_a_quantised_engine_needs_a_baseline_or_a_budget(pupil):
    bench = bench_of(pupil)
    llm = bench.engine("int8-weights")
    llm.info = replace(llm.info, precision=Precision("float32", "int8"))
    baseline, first = bench.accept(llm)
    assert first.status == "inconclusive"
    assert bench.judge(llm, baseline).status == "passed"
    assert bench_of(pupil, budget="1%").judge(llm).status == "passed"


def test_a_scorer_that_is_content_with_anything_cannot_pass(pupil):
    assert bench_of(pupil, scorer=lambda text, row: True).verdict().status == "inconclusive"


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda text, row: 85, "on row 0 and the output '#### 0', gave 85"),
        (lambda text, row: None, "gave None"),
        (lambda text, row: float("nan"), "gave nan"),
        (lambda text, row: row["label"], "raised KeyError('label')"),
    ],
)
def test_a_bad_scorer_is_named_with_its_row(pupil, scorer, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        bench_of(pupil, scorer=scorer)


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        ("exact", ["Paris", "巴黎"], " 巴黎\n", "Paris."),
        ("starts_with", "B", " B. two", "A or B"),
        ("contains", "Paris", "It is Paris.", "paris"),
        ("number", 1200, "3 x 400 = $1,200.00.", "-1200"),
        ("number", "5", "pages 3-5", "0.5"),
        ("number", 0.5, "about .5", "5"),
        ("rouge1", "the bridge closed", "The bridge closed.", "a road"),
    ],
)
def test_built_in_scorers(name, answer, right, wrong):
    assert [built_in(name)(text, {"answer": answer}) for text in (right, wrong, "")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"question": "?"}, {}, "qa.jsonl: row 0: it is {'question': '?'}"),
        ({"prompt": "?", "answer": " "}, {"scorer": "contains"}, "row 0: answer is ' '"),
        ({"prompt": "?", "answer": "ten"}, {"scorer": "number"}, "'ten' is not a number"),
        (SUMS[0], {"scorer": "exakt"}, "Did you mean 'exact'"),
        (SUMS[0], {"scorer": "absent:f"}, "cannot load the scorer 'absent:f'"),
        (SUMS[0], {"scorer": "json:load_s"}, "Did you mean 'loads'"),
        (SUMS[0], {"budget": "1 percent"}, "budget is '1 percent'"),
        (SUMS[0], {"budget": -1}, "budget is -1"),
        (SUMS[0], {"file": None}, "file is None"),
    ],
)
def test_bad_settings_and_rows_are_refused_before_any_model_loads(tmp_path, row, settings, message):
    write_lines(tmp_path / "qa.jsonl", [row])
    with pytest.raises(ConfigError, match=re.escape(message)):
        suites.tasks("custom", {"file": "qa.jsonl", **settings}, tmp_path)


def test_a_rows_system_text_is_sent_and_other_request_keys_are_named():
    row = {"prompt": "Capital?", "system": "Be brief.", "answer": "Paris", "temperature": 1}
    task = Benchmark([row], "exact")
    turns = [(turn["role"], turn["content"]) for turn in task.items[0].request.prompt]
    assert turns == [("system", "Be brief."), ("user", "Capital?")]
    assert [notice.rpartition(": ")[2] for notice in task.notices] == ["temperature"]


def hashes(text, row):
    return text.startswith("####")


def share_right(texts, rows):
    """Like BLEU, a ratio of two sums over the corpus."""
    right = [
        t for t, row in zip(texts, rows, strict=True) if t.split()[-1:] == [str(row["answer"])]
    ]
    return sum(map(len, right)) / max(sum(map(len, texts)), 1)


def test_any_of_several_metrics_can_fail_and_is_judged_again(pupil):
    bench = bench_of(pupil, scorer=["number", hashes])
    passed = bench.verdict()
    assert (passed.status, passed.details[0]) == ("passed", "hashes 100.0%")
    verdict = bench.judge(Watched(bench.engine(), lambda beam: replace(beam, text=beam.text[4:])))
    assert verdict.status == "regression"
    assert [finding["rule"] for finding in verdict.data["findings"]] == ["worse"]
    assert verdict.data["shown"][0] == "hashes 0.0% (original 100.0%)"
    assert verdict.data["others"][0]["after"] == (0,) * 48
    assert [one.kind for one in judge_again(verdict.data, 1)][-1] == "regression"


@pytest.mark.parametrize("rows", [SUMS, SUMS * 4], ids=["each sample", "parts of three"])
def test_a_corpus_scorer_gives_its_own_figure_and_a_broken_model_fails_it(pupil, rows):
    bench = bench_of(pupil, rows, None, corpus_scorer=share_right)
    assert bench.verdict().status == "passed"
    verdict = bench.verdict("lost-head")
    texts = [
        o.text for o in bench.engine("lost-head").generate([i.request for i in bench.task.items])
    ]
    assert (verdict.status, len(verdict.data["after"])) == ("regression", min(len(rows), 64))
    assert verdict.data["means"]["corpus score"] == pytest.approx(
        100 * share_right(texts, rows), abs=1e-3
    )


def test_a_config_names_its_metrics(pupil, tmp_path):
    write_lines(tmp_path / "pears.jsonl", SUMS)
    (tmp_path / "marks.py").write_text(f"{SCORER}def whole(texts, rows):\n    return 0.5\n")
    settings = {"scorer": {"right": "marks:doubled"}, "corpus_scorer": ["marks:whole"]}
    tasks = suites.tasks(
        "custom", {"file": "pears.jsonl", "max_new_tokens": 4, **settings}, tmp_path
    )
    assert Bench(pupil, *tasks).verdict().data["means"] == {"right": 100, "whole": 50}
    with pytest.raises(ConfigError, match="two scorers have one name"):
        Benchmark(SUMS, [lambda text, row: 1, lambda text, row: 0])


MARKS = """
LENGTH = 3
UNUSED = 1

def start(text):
    return text[:LENGTH]

def marks(text, row):
    return start(text) == row["answer"]

def plain(text, row):
    return text == row["answer"]
"""


@pytest.mark.parametrize(
    ("edit", "stale"),
    [(("[:LENGTH]", "[LENGTH:]"), True), (("= 3", "= 4"), True), (("= 1", "= 2"), False)],
)
def test_editing_what_a_scorer_uses_changes_its_fingerprint(tmp_path, edit, stale):
    (tmp_path / "before.py").write_text(MARKS)
    (tmp_path / "after.py").write_text(MARKS.replace(*edit))
    before, after = (fingerprint(loaded(f"{name}:marks", tmp_path)) for name in ("before", "after"))
    assert (before != after) == stale
    # References of a scorer that uses nothing else stay valid.
    assert fingerprint(loaded("after:plain", tmp_path)) == MARKS[MARKS.index("def plain") :]


@pytest.mark.parametrize("name", ["exact", "starts_with", "contains", "number", "rouge1"])
def test_a_built_in_scorers_fingerprint_is_its_name_and_not_our_source(name):
    assert fingerprint(built_in(name)) == [None, f"(('{name}',), {{}})"]
