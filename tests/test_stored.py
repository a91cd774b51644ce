"""What a release has stored opens in every later one."""

import shutil
from pathlib import Path

import pytest

from pytest_trtllm import cli
from pytest_trtllm.core.errors import ConfigError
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


@pytest.mark.slow
def test_signatures_are_added_to_a_reference_of_format_1_and_its_baseline_stays(tmp_path):
    project = Project(shutil.copytree(STORED / "format-1", tmp_path / "project"))
    flags = ("--trtllm-config=accuracy.yaml", "-m", "drift")
    assert "--trtllm-record adds them" in project.run(*flags).text
    outcome = project.run(*flags, "--trtllm-record")
    assert (outcome.code, outcome.statuses) == (0, ["recorded"]), outcome
    assert "held against the accepted baseline" in str(outcome.results[0]["details"])
    assert "--trtllm-record adds them" not in outcome.text
    [path] = project.folder.glob("references/*/drift-prompts.????????.json")
    assert references.read(path).reference.signatures["numbers"]["rope-base"] == 10000
    path.write_text(path.read_text().replace('"rope-base":10000', '"rope-base":20000'))
    with pytest.raises(ConfigError, match="checksum"):
        references.read(path)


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
