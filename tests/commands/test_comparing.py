"""`compare`, on results as the gates make them."""

import random
from dataclasses import replace

import pytest

from pytest_trtllm import cli
from pytest_trtllm.commands.comparing import compare
from pytest_trtllm.report.files import write_report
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


def test_a_run_that_passes_may_be_surely_worse_and_the_change_is_named(command, tmp_path):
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
    assert (step.moved, step.crept, step.changes) == (3, False, ["tensorrt_llm: 1.3 -> 1.4"])
    [creep] = compare([night(day + 1, drifted(0.5 * 1.1**day)) for day in range(6)]).checks
    assert (creep.status, creep.moved, creep.crept) == ("WORSE", 3, True)


def test_a_list_of_changes_that_is_cut_short_says_so():
    first, last = night(1, drifted(1)), night(2, drifted(1))
    last.results[0].provenance["options"].update({f"option{n}": n for n in range(25)})
    [check] = compare([first, last]).checks
    assert check.changes[19:] == ["option19: unset -> 19", "and 5 more"]


def scored(day, after):
    verdict, names = scores(after, after), list(range(len(after)))
    data = {"names": names, "samples": 400, "metric": {"name": "accuracy", "smooth": False}}
    return night(day, replace(verdict, data={**verdict.data, **data}))


def test_scores_are_paired_on_the_samples_that_both_reached():
    draw = random.Random(0)
    first = [100.0 * (draw.random() < 0.6) for _ in range(400)]
    flipped = [100 - score if at % 40 == 0 else score for at, score in enumerate(first)]
    lost = [0.0 if at % 8 == 0 else score for at, score in enumerate(first)]
    assert compare([scored(1, first), scored(2, flipped)]).standing.headline == "NOT WORSE"
    [check] = compare([scored(1, first), scored(2, lost[:256])]).checks
    assert (check.status, check.text.endswith("on 256 samples")) == ("WORSE", True)


def test_a_new_regression_is_worse_whatever_its_size():
    runs = [night(1, drifted(1)), night(2, replace(drifted(1), status="regression"))]
    assert compare(runs).standing.headline == "WORSE"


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
        assert "it moved in run 4, of 2026-03-04" in browser.find_element("tag name", "pre").text
        command(marked_up(), marked_up())
        browser.get((tmp_path / "compare.html").as_uri())
        assert browser.find_elements("css selector", "script, img, a") == []
        assert MARKUP[:24] in browser.page_source.replace("&lt;", "<").replace("&gt;", ">")
        assert browser.get_log("browser") == []
