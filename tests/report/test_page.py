"""report.html in a real browser."""

import json
import re
from dataclasses import replace

import pytest

from pytest_trtllm import cli
from pytest_trtllm.core.fault_fit import FaultFit
from pytest_trtllm.core.verdict import Result
from pytest_trtllm.report.files import write_report
from pytest_trtllm.report.page import page
from tests.support import models

from .browser import chromium, set_scheme
from .samples import drifted, marked_up, result_of, run_of, scores, texts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as session:
        yield session


@pytest.fixture
def show(browser, tmp_path):
    def show(run=None, folder=tmp_path):
        if run:
            write_report(folder, run)
        browser.get_log("browser")
        browser.get((folder / "report.html").as_uri())

    return show


def each(browser, selector, value="e.textContent"):
    script = f"return [...document.querySelectorAll(arguments[0])].map(e => {value})"
    return browser.execute_script(script, selector)


def seen(browser, selector):
    return sum(each(browser, selector, "e.checkVisibility()"))


def click(browser, selector):
    browser.find_element("css selector", selector).click()


def test_a_real_run_is_shown_and_judged_again(browser, show, project):
    row = {"model": models.PYTHIA, "revision": models.REVISIONS[models.PYTHIA], "device": "cpu"}
    configs = [{"suites": ["drift", "similarity"]}, {"options": {"fault": "fp8-weights"}}]
    project.write("c.yaml", {"models": [{**row, "dtype": "float16", "configs": configs}]})
    outcome = project.run("--trtllm-config=c.yaml", "--trtllm-backend=transformers")
    assert sorted(outcome.statuses) == ["passed", "passed", "regression"], outcome
    show(folder=project.folder / "report")
    assert each(browser, "h1") == ["FAILED"]
    assert "transformers on cpu" in each(browser, "body > dl dd")
    assert each(browser, "#grid td", "e.querySelectorAll('.chip').length") == [2, 1]
    assert re.fullmatch(r"✗ drift \d+\.\d+x floor", each(browser, ".chip.bad", "e.innerText")[0])
    assert each(browser, "#grid small") == ["fault: fp8-weights"]
    heights = "e.points.length && [...e.points].reduce((sum, p) => sum - p.y, 0) / e.points.length"
    floor, drift = each(browser, ".check.bad polyline:not(.limit)", heights)
    assert drift > floor + 0.03  # of the drawing's height
    (failed,) = (result for result in outcome.results if result["status"] == "regression")
    steps = failed["data"]["texts"][0]["steps"]
    shown = each(browser, ".check.bad .text")[:2]
    assert shown == ["".join(step[side] for step in steps).replace("\n", "↵") for side in (2, 3)]
    assert seen(browser, ".check.bad .actual :is(.h2, .h3)") > 0
    assert browser.get_log("browser") == []

    again = project.folder / "again"
    loose = ["--margin=5", "--far-out=100", "--threshold=0.5", f"--output={again}"]
    assert cli.main(["report", str(project.folder / "report"), *loose]) == 0
    show(folder=again)
    assert each(browser, "h1") == ["PASSED (judged again)"]
    assert f"Changed: {failed['case']}, from regression to passed." in each(browser, "aside li")


def test_markup_in_any_text_stays_text(browser, show):
    show(marked_up())
    assert browser.title == "Accuracy: FAILED (judged again)"
    assert each(browser, "script, img, body style, [onerror], a:not([href^='#c'])") == []
    assert seen(browser, ".check") == 4
    for place in ("#grid th", "aside li", ".actual", ".scores td", ".verdict", "pre", "dd"):
        assert any("<script>document.title=" in text for text in each(browser, place)), place
    assert not {"\x1b", "\u202e"} & set(each(browser, "body")[0])
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_the_policy_would_stop_markup_that_got_through(browser, show, tmp_path):
    (tmp_path / "dot.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="9"/>')
    added = (
        "<script>document.title='taken'</script><img src=dot.svg><style>h1{display:none}</style>"
    )
    (tmp_path / "report.html").write_text(page(run_of()).replace("<body>", f"<body>{added}"))
    show()
    assert browser.title != "taken"
    assert (each(browser, "img", "e.naturalWidth"), seen(browser, "h1")) == ([0], 1)


def test_only_a_whole_run_that_compared_something_looks_green(browser, show):
    good = result_of(drifted(1))
    runs = {
        "PASSED": run_of(good),
        "INCOMPLETE": run_of(good, complete=False),
        "NOTHING COMPARED": run_of(Result(status="skipped", case="a")),
        "PARTIAL": run_of(good, planned=["a", "b"]),
        "RECORDED": run_of(replace(good, status="recorded")),
        "FAILED": run_of(good, Result(status="engine error", case="b")),
    }
    for headline, run in runs.items():
        show(run)
        assert each(browser, "h1") == [headline]
        red, green, _ = colour(browser, "h1", "color")
        assert (green > red) == (headline == "PASSED")


def colour(browser, selector, what):
    found = each(browser, selector, f"getComputedStyle(e).{what}")[0]
    return json.loads(f"[{found.partition('(')[2][:-1]}]")


def test_the_page_is_light_or_dark_as_the_reader_prefers(browser, show):
    show(run_of(result_of(drifted(3))))
    for scheme, sign in (("dark", -1), ("light", 1)):
        set_scheme(browser, scheme)
        ink = sum(colour(browser, "body", "color"))
        for ground in ("body", ".actual .h1"):
            assert sign * (sum(colour(browser, ground, "backgroundColor")) - ink) > 400


def test_a_phone_shows_the_whole_page_with_legible_charts(browser, show):
    verdict = drifted(3)
    fault = FaultFit("rope-base", 5e5, -40.0, 0.5, limit=0.5).diagnosis().to_data()
    phone = {"width": 360, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        failed = result_of(verdict, data={**verdict.data, **fault})
        show(run_of(*(replace(failed, configuration=f"float16-option={n}") for n in range(3))))
        assert each(browser, "html", "e.scrollWidth") == [360]
        assert each(browser, ".scroll", "e.scrollWidth <= e.clientWidth") == [True]
        assert seen(browser, ".column") == 3
        boxes = each(browser, "svg text", "e.getBoundingClientRect().toJSON()")
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert len(boxes) > 10
    assert all(box["height"] >= 10 and box["left"] >= 0 and box["right"] <= 360 for box in boxes)


def test_scores_and_texts_show_what_changed(browser, show):
    changed = scores([50.0] * 4, [50.0, 20.0, 60.0, 45.0], ["same", "worst", "better", "worse"])
    show(
        run_of(result_of(changed), result_of(texts("Rome is old. 北京", "Rome is new. 南京"), "b"))
    )
    assert each(browser, ".scores td") == ["worst", "50", "20", "-30", "worse", "50", "45", "-5"]
    assert each(browser, "span.key") == ["2 worse", "1 better"]
    assert each(browser, "svg :is(.worse, .better)", "e.getAttribute('d').match(/M/g).length") == [
        2,
        1,
    ]
    assert each(browser, ".text span") == ["old", "北", "new", "南"]


@pytest.mark.parametrize("columns", [10, 1000])
def test_a_thousand_configurations_stay_usable(browser, show, tmp_path, columns):
    good, bad = result_of(drifted(1)), result_of(drifted(3))
    places = ({"model": f"m{n // 10}", "configuration": f"c{n % columns}"} for n in range(1000))
    results = [replace(bad if n == 987 else good, **at) for n, at in enumerate(places)]
    show(run_of(*results))
    assert (tmp_path / "report.html").stat().st_size < 5 << 20
    assert len(each(browser, "#grid .chip")) == len(each(browser, ".check")) == 1000
    assert len(each(browser, "#grid thead th")) <= 11
    assert each(browser, ".wrong b", "e.getBoundingClientRect().bottom < innerHeight") == [True] * 2
    click(browser, "#only")
    assert (seen(browser, "#grid .chip"), seen(browser, ".check")) == (1, 1)
    click(browser, "#only")
    click(browser, "#grid tbody tr:last-child .chip")
    assert each(browser, "details[open]:has(> :target) summary b") == ["m99"]
