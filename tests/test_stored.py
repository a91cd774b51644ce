"""What a release has stored opens in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from pytest_trtllm import cli
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.formats import config
from pytest_trtllm.report import results
from pytest_trtllm.store import durations, engines, references
from tests.support.project import Project

STORED = Path(__file__).with_name("stored")
# For each module that has a format: where a sample has its files, and their field for the format.
KINDS = {
    config: ("accuracy.yaml", "version"),
    references: ("references/*/*.json", "format"),
    results: ("results.json", "format"),
    engines: (f"cache/engines/*/{engines.MANIFEST}", "format"),
    durations: ("cache/durations.json", "format"),
}


def document_of(path):
    parse = yaml.safe_load if path.suffix == ".yaml" else json.loads
    return parse(path.read_text(encoding="utf-8"))


@pytest.fixture(params=sorted(path.name for path in STORED.glob("format-*")))
def stored(request, tmp_path):
    return Project(shutil.copytree(STORED / request.param, tmp_path / "project"))


@pytest.mark.parametrize("module", KINDS, ids=lambda module: module.__name__)
def test_each_format_has_a_sample_whose_files_are_of_that_format(module):
    pattern, field = KINDS[module]
    for version in range(1, module.FORMAT + 1):
        paths = (STORED / f"format-{version}").glob(pattern)
        assert {document_of(path)[field] for path in paths} == {version}


def test_every_reference_and_baseline_opens_whole_and_reading_changes_no_file(stored):
    paths = references.files_in(stored.folder / "references")
    before = {path: path.read_bytes() for path in paths}
    files = {path: references.read(path) for path in paths}
    assert {path: path.read_bytes() for path in paths} == before
    for path, file in files.items():
        document = document_of(path)
        assert file.reference.rows == document["rows"] != []
        assert file.reference.facts == document["facts"]
        assert file.reference.signatures == document.get("signatures", {})
        assert file.reference.provenance.items() >= document["provenance"].items()
        assert file.reference.checksum == document["checksum"]
        assert path == stored.folder / "references" / references.file_name(file.key, file.baseline)
    baselines = [file for file in files.values() if file.baseline]
    assert (len(files), len(baselines)) == (6, 3)
    for baseline in baselines:
        reference = files[stored.folder / "references" / references.file_name(baseline.key)]
        assert baseline.reference.facts["reference"] in reference.reference.checksums


def test_upgrading_gives_the_current_format_and_leaves_that_alone(stored):
    for path in references.files_in(stored.folder / "references"):
        document = document_of(path)
        upgraded = references.upgrade(document)
        assert document == document_of(path)
        assert upgraded["format"] == references.FORMAT
        assert references.upgrade(upgraded) == upgraded


def test_a_reference_of_format_1_has_tried_the_noise_floor_of_every_dtype():
    [path] = STORED.glob("format-1/references/*/drift-prompts.????????.json")
    reference = references.read(path).reference
    assert set(reference.provenance["floors"]) == set(reference.rows[0]["floors"]) == set(DTYPES)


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
    assert "the accepted baseline" in str(outcome.results[0]["details"])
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
