"""What a release has stored opens in every later one."""

import shutil
from pathlib import Path

import pytest

from pytest_trtllm import cli
from pytest_trtllm.formats import config
from pytest_trtllm.report import results
from pytest_trtllm.store import durations, engines, references
from tests.support.project import Project

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=sorted(path.name for path in STORED.glob("format-*")))
def stored(request, tmp_path):
    return Project(shutil.copytree(STORED / request.param, tmp_path / "project"))


@pytest.mark.parametrize("module", [config, references, results, engines, durations])
def test_each_format_has_its_sample(module):
    assert (STORED / f"format-{module.FORMAT}").is_dir()


@pytest.mark.slow
def test_the_config_passes_against_its_references_and_baselines(stored):
    outcome = stored.run("--trtllm-config=accuracy.yaml")
    assert (outcome.code, outcome.statuses) == (0, ["passed"] * 3), outcome
    [drift] = [result for result in outcome.results if result["gate"] == "drift"]
    assert any("the accepted baseline" in line for line in drift["details"])


def test_the_results_are_shown_and_judged_again(stored, capsys):
    limits = ["--margin=3", "--threshold=0.9", "--budget=1%"]
    output = stored.folder / "again"
    arguments = ["report", str(stored.folder / "results.json"), f"--output={output}", *limits]
    assert cli.main(arguments) == 0
    assert "3 of 3 results; 0 changed" in capsys.readouterr().out
    assert "<polyline" in (output / "report.html").read_text(encoding="utf-8")


def test_the_cache_is_used_and_not_built_again(stored):
    cache = stored.folder / "cache"
    assert list(durations.read(cache)) == ["pythia-14m-float32"]
    [entry] = engines.EngineCache(cache, 1).entries()
    held = engines.EngineCache(cache, 1).hold("sample", entry.recipe, pytest.fail)
    held.lock.release()
    assert (held.folder, held.built) == (entry.folder, False)
