"""`compare`, on results as the gates make them."""

import errno
import math
import os
import random
from dataclasses import replace

import pytest

from pytest_trtllm import cli
from pytest_trtllm.commands.compare.command import compare
from pytest_trtllm.core.verdict import Result
from pytest_trtllm.gates import checklist
from pytest_trtllm.gates.rules import apply, decide
from pytest_trtllm.report.files import write_report
from pytest_trtllm.tasks.beams import rules as beams
from pytest_trtllm.tasks.benchmarks import aggregate_rules as aggregate
from pytest_trtllm.tasks.export import cost_rules as export_cost
from pytest_trtllm.tasks.similarity import rules as similarity
from pytest_trtllm.tasks.speculation import rules as acceptance
from tests.report.browser import chromium
from tests.report.samples import MARKUP, drifted, marked_up, result_of, run_of, scores
from tests.support.models import ROOT


def night(day, verdict, version="1.0", **fields):
    made = {"versions": {"tensorrt_llm": version}, "options": {}}
    return run_of(result_of(verdict, provenance=made, **fields), started=f"2026-03-{day:02} 02:00")


@pytest.fixture
def command(tmp_path, capsys):
    def run(*runs):
        for number, one in enumerate(runs):
            write_report(tmp_path / f"runs/{number}", one)
        paths = [str(tmp_path / f"runs/{number}") for number in range(len(runs))]
        code = cli.main(["compare", *paths, "--output", str(tmp_path)])
        return code, capsys.readouterr().out

    return run


def test_a_run_that_passes_may_be_significantly_worse_and_the_change_is_named(command, tmp_path):
    code, text = command(night(1, drifted(0.6)), night(2, drifted(1.1), "1.1", configuration="b"))
    assert (code, drifted(1.1).status) == (1, "passed")
    assert "WORSE: a b drift: 1.82 times the drift, on 12 requests" in text
    assert "changed: tensorrt_llm: 1.0 -> 1.1" in text
    assert "1.82 times the drift" in (tmp_path / "compare.md").read_text()


@pytest.mark.parametrize(("times", "word"), [(1.1, "not worse"), (0.5, "better")])
def test_rounding_and_an_improvement_pass(command, times, word):
    code, text = command(night(1, drifted(1)), night(2, drifted(times)))
    assert (code, f"{word}: a" in text) == (0, True)


def test_a_step_is_dated_and_so_is_slow_creep():
    sizes = [0.5, 0.5, 0.5, 1.0, 1.0]
    runs = [night(day, drifted(size), f"1.{day}") for day, size in enumerate(sizes, 1)]
    [step] = compare(runs).checks
    assert (step.moved, step.crept, step.suspects) == (3, False, ["tensorrt_llm: 1.3 -> 1.4"])
    assert step.changes == ["tensorrt_llm: 1.1 -> 1.5"]
    [creep] = compare([night(day + 1, drifted(0.5 * 1.1**day)) for day in range(6)]).checks
    assert (creep.status, creep.moved, creep.crept) == ("WORSE", 3, True)


def test_runs_keep_the_order_of_the_arguments_and_go_by_their_folders(
    tmp_path, capsys, monkeypatch
):
    def output_of(*paths):
        return cli.main(["compare", *paths]), capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    # The version in the middle was tested last, as it is when a regression is narrowed down.
    for version, day, size in (("1.0", 1, 0.5), ("1.2", 2, 1.0), ("1.1", 3, 0.5)):
        write_report(tmp_path / f"runs/v{version}", night(day, drifted(size), version))
    code, text = output_of("runs/v1.0", "runs/v1.1", "runs/v1.2")
    assert (code, "it moved in runs/v1.2 (2026-03-02" in text) == (1, True), text
    assert "changed by then: tensorrt_llm: 1.1 -> 1.2" in text
    assert output_of("runs", "runs/v1.2") == (code, text)
    code, text = output_of("runs")
    assert (code, "from runs/v1.0 (2026-03-01 02:00) to runs/v1.1" in text) == (0, True), text
    assert output_of("runs/v1.0", "runs/v1.2", "runs/v1.0")[0] == 4


def test_every_change_is_listed(command, tmp_path):
    first, last = night(1, drifted(1)), night(2, drifted(1))
    last.results[0].provenance["options"].update({f"option{n}": n for n in range(25)})
    code, text = command(first, last)
    assert (code, text.count("changed: option")) == (0, 25)
    assert "option24: unset -> 24" in (tmp_path / "compare.md").read_text()


def scored(day, after):
    return night(day, scores(after, after, samples=400))


def test_scores_are_paired_on_the_samples_that_both_reached():
    draw = random.Random(0)
    first = [100.0 * (draw.random() < 0.6) for _ in range(400)]
    flipped = [100 - score if at % 40 == 0 else score for at, score in enumerate(first)]
    lost = [0.0 if at % 8 == 0 else score for at, score in enumerate(first)]
    assert compare([scored(1, first), scored(2, flipped)]).status.headline == "NOT WORSE"
    [check] = compare([scored(1, first), scored(2, lost[:256])]).checks
    assert (check.status, check.text.endswith("on 256 samples")) == ("WORSE", True)


def test_a_new_regression_is_worse_whatever_its_size():
    runs = [night(1, drifted(1)), night(2, replace(drifted(1), status="regression"))]
    assert compare(runs).status.headline == "WORSE"


def test_runs_that_share_nothing_fail(command):
    code, text = command(night(1, drifted(1)), night(2, drifted(1), model="other"))
    assert (code, "NOTHING COMPARED" in text) == (1, True)


def test_results_of_the_release_are_read(capsys):
    paths = [str(ROOT / f"tests/stored/format-{number}/results.json") for number in (1, 2)]
    assert cli.main(["compare", *paths]) == 0
    assert "perplexity 358.8 -> 358.8," in capsys.readouterr().out


@pytest.mark.slow
def test_the_page_plots_each_history_and_text_stays_text(command, tmp_path):
    runs = [night(day, drifted(0.5 if day < 4 else 1.0)) for day in range(1, 6)]
    with chromium(tmp_path / "profile") as browser:
        command(*runs)
        browser.get((tmp_path / "compare.html").as_uri())
        line = browser.find_element("css selector", "polyline.drift")
        assert (len(line.get_attribute("points").split()), line.rect["height"] > 100) == (5, True)
        assert "runs/3 (2026-03-04" in browser.find_element("tag name", "pre").text
        command(marked_up(), marked_up())
        browser.get((tmp_path / "compare.html").as_uri())
        assert browser.find_elements("css selector", "script, img, a") == []
        assert MARKUP[:24] in browser.page_source.replace("&lt;", "<").replace("&gt;", ">")
        assert browser.get_log("browser") == []


def with_second_check(run, status):
    second = Result(status=status, model="b", task="drift", case="b")
    if status == "passed":
        second = result_of(drifted(1), "b")
    return replace(run, results=[*run.results, second], planned=[*run.planned, "b"])


def test_two_runs_that_fail_alike_are_no_pass(command):
    code, text = command(night(1, drifted(3)), night(2, drifted(3)))
    assert (code, text.splitlines()[-1].partition(":")[0]) == (1, "LAST RUN FAILED")


@pytest.mark.parametrize(
    ("status", "headline"),
    [
        ("engine error", "WORSE"),
        ("inconclusive", "WORSE"),
        ("skipped", "WORSE"),
        ("waived", "NOT WORSE"),
    ],
)
def test_a_check_that_no_longer_gets_a_verdict_is_worse_unless_it_is_waived(status, headline):
    first = with_second_check(night(1, drifted(1)), "passed")
    last = with_second_check(night(2, drifted(1)), status)
    assert compare([first, last]).status.headline == headline


@pytest.mark.parametrize(
    ("fields", "headline"),
    [({"complete": False}, "LAST RUN INCOMPLETE"), ({"planned": ["a", "b"]}, "LAST RUN PARTIAL")],
)
def test_the_last_run_must_be_whole(command, tmp_path, fields, headline):
    code, _ = command(night(1, drifted(1)), replace(night(2, drifted(1)), **fields))
    assert code == 1
    assert headline in (tmp_path / "compare.md").read_text()


def test_a_first_run_with_a_regression_is_not_the_yardstick():
    runs = [night(1, drifted(3)), night(2, drifted(0.6)), night(3, drifted(1.1))]
    assert compare(runs).status.headline == "WORSE"


def test_nor_is_a_run_that_accepted_a_baseline_without_figures():
    accepted = night(1, drifted(1), status="recorded", data={"accepting": True})
    runs = [accepted, night(2, drifted(0.6)), night(3, drifted(1.1))]
    assert [check.status for check in compare(runs[:2]).checks] == ["not compared"]
    assert compare(runs).status.headline == "WORSE"


@pytest.mark.parametrize("data", [{}, {"requests": 3, "evidence": "top-k", "floor": 0.01}])
def test_damaged_figures_fail_beside_a_check_that_is_no_worse(data):
    first = with_second_check(night(1, drifted(1)), "passed")
    last = with_second_check(night(2, drifted(1), data=data), "passed")
    assert compare([first, last]).status.headline == "DAMAGED"


@pytest.mark.parametrize(("floors", "code"), [(0.6, 0), (1.1, 1)])
def test_other_weights_are_listed_and_compared_by_their_own_noise_floor(command, floors, code):
    verdict = drifted(floors)
    requests = [[3 * drift, 3 * floor] for drift, floor in verdict.data["requests"]]
    data = {**verdict.data, "requests": requests, "floor": 3 * verdict.data["floor"]}
    first, last = night(1, drifted(0.6)), night(2, verdict, data=data)
    first.results[0].provenance.update({"model files": "aaaa", "reference": "1111"})
    last.results[0].provenance.update({"model files": "bbbb", "reference": "2222"})
    exit_code, text = command(first, last)
    assert (exit_code, "changed: model files: aaaa -> bbbb" in text) == (code, True)


def cost(perplexity):
    means = {"kl": perplexity / 100 - 0.18, "before": math.log(20), "after": math.log(perplexity)}
    sums = {name: 64 * mean for name, mean in means.items()}
    stretches = [export_cost.Stretch(tokens=64, same=58, **sums)] * 16
    measured = export_cost.Cost(stretches, has_rounding=False, budget=500.0)
    return decide("export-cost", export_cost.judge(measured))


def speculation(rate):
    rates = [rate + request / 100 for request in range(12)]
    run = acceptance.Acceptance(rates, rates, 0.1, 0.001)
    verdict = decide("drift", acceptance.judge(run))
    return replace(verdict, data={**drifted(1).data, **verdict.data})


def similar_texts(wrong_letters):
    expected = "the ferry leaves at nine and is back by noon"
    actual = expected[: len(expected) - wrong_letters] + "#" * wrong_letters
    samples = [similarity.SimilaritySample(f"request {n}", expected, actual) for n in range(16)]
    return decide("similarity", similarity.judge(samples, 0.8))


def beam_searches(error, missed=0.0):
    searches = [
        beams.Search(f"request {n}", error * (1 + n / 100), 0.02, missed, 0.25) for n in range(24)
    ]
    return decide("beams", beams.judge(searches, "float16", 0.001, False))


def aggregate_score(value):
    score = aggregate.AggregateScore("accuracy", value, 60.0, aggregate.HYPOTHESES["mmlu"])
    return decide("aggregate", apply(aggregate.RULES, score))


# For each kind of check: a first run, one that differs by noise, and a worse one. All three pass.
KINDS = {
    "export-cost": lambda: [cost(22.0), cost(22.3), cost(66.0)],
    "speculation": lambda: [speculation(2.5), speculation(2.45), speculation(1.5)],
    "similarity": lambda: [similar_texts(0), similar_texts(0), similar_texts(6)],
    "beams' logprobs": lambda: [beam_searches(0.01), beam_searches(0.011), beam_searches(0.02)],
    "beams missed": lambda: [beam_searches(0.01, missed) for missed in (0.0, 0.02, 0.25)],
    "aggregate": lambda: [aggregate_score(63.0), aggregate_score(62.5), aggregate_score(59.0)],
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_check_has_a_metric(command, kind):
    verdicts = KINDS[kind]()
    assert [verdict.status for verdict in verdicts] == ["passed"] * 3
    first, alike, worse = (night(day, verdict) for day, verdict in enumerate(verdicts, 1))
    assert [command(first, last)[0] for last in (alike, worse)] == [0, 1]
    [check] = compare([first, alike, worse]).checks
    assert (check.status, check.moved, None in check.values) == ("WORSE", 2, False)


def test_a_part_that_is_no_longer_checked_is_named():
    held = checklist.SubCheck(checklist.HELD, "")
    first, last = (
        night(day, decide("text", checklist.judge({"eos": held, "stop": held}, leave_out)))
        for day, leave_out in ((1, ()), (2, ["stop"]))
    )
    [check] = compare([first, last]).checks
    assert (check.values, "stop is now left out" in check.text) == ([2, 1], True)


@pytest.mark.parametrize("mishap", ["a full disk", "a damaged run"])
def test_no_earlier_comparison_survives_a_failure(command, tmp_path, monkeypatch, mishap):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert command(night(1, drifted(1)), night(2, drifted(1)))[0] == 0
    if mishap == "a full disk":
        monkeypatch.setattr(os, "fsync", no_room)
    else:
        (tmp_path / "runs/1/results.json").write_text("{")
    assert cli.main(["compare", str(tmp_path / "runs"), "--output", str(tmp_path)]) == 4
    assert list(tmp_path.glob("compare.*")) == []


def test_a_run_is_not_compared_with_itself(tmp_path):
    write_report(tmp_path, night(1, drifted(1)))
    assert cli.main(["compare", str(tmp_path), str(tmp_path / "results.json")]) == 4


def test_a_night_that_lost_all_its_jobs_is_still_the_last(tmp_path):
    for day in (1, 2):
        write_report(tmp_path / f"runs/{day}", night(day, drifted(1)))
    assert cli.main(["report", str(tmp_path / "lost"), "--output", str(tmp_path / "runs/3")]) == 1
    assert cli.main(["compare", str(tmp_path / "runs")]) == 1


@pytest.mark.parametrize(
    ("version", "server", "code"), [("1.0+cu129", None, 0), ("1.1", None, 1), ("1.1", "other", 0)]
)
def test_shards_of_different_builds_do_not_merge_into_a_pass(tmp_path, version, server, code):
    shards = {"a": night(1, drifted(1)), "b": night(2, drifted(1), version, name="b")}
    shards["b"].results[0].provenance["server"] = server
    for name, shard in shards.items():
        write_report(tmp_path / name, replace(shard, planned=["a", "b"]))
    assert cli.main(["report", str(tmp_path)]) == code
