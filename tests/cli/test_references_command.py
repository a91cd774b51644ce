"""`pytest-trtllm references`, on a project with three references and their baselines."""

import re
import shutil

import pytest

from pytest_trtllm.store.references import Key, Reference, References
from tests.support.planning import SERIAL_AND_XDIST
from tests.support.project import Project
from tests.test_stored import STORED


@pytest.fixture
def project(tmp_path, pythia):
    found = Project(shutil.copytree(STORED / "format-1", tmp_path / "project"))
    found.write("pytest.ini", "[pytest]\ntrtllm_config = accuracy.yaml\n")
    return found


@pytest.fixture
def unused(project):
    key = Key("pythia-14m", "old", {"prompts": "gone"})
    return References([project.folder / "references"]).save(key, Reference([], {}, {}))


def files(project):
    return {path: path.read_bytes() for path in project.folder.glob("references/*/*.json")}


def test_the_list_tells_used_from_unused_and_damaged(project, unused):
    project.write("references/other/short.0123abcd.json", "<<<<<<< ours\n")
    outcome = project.command("references")
    rows = re.findall(r"^pythia-14m +([a-z-]+)\.\w{8} .* (yes|no|\?) ", outcome.text, re.M)
    assert {*rows} == {
        ("drift-prompts", "yes"),
        ("similarity-prompts", "yes"),
        ("perplexity-passages", "yes"),
        ("old", "no"),
    }, outcome
    assert "baseline transformers-pythia-14m-float32" in outcome.text
    assert re.search("DAMAGED: .*short.0123abcd.json has merge-conflict marks", outcome.text)


@pytest.mark.parametrize(("accepted_against", "stale"), [("earlier", False), ("another", True)])
def test_a_floor_that_was_added_makes_no_baseline_stale(project, accepted_against, stale):
    stored, key = References([project.folder / "references"]), Key("m", "drift", {})
    stored.save(key, Reference([], {}, {"earlier checksums": ["earlier"]}))
    stored.save(key, Reference([], {"reference": accepted_against}, {}), "ours")
    assert ("baseline ours (STALE)" in project.command("references").text) == stale


def test_a_preview_shows_the_change_and_writes_nothing(project):
    before = files(project)
    config = (project.folder / "accuracy.yaml").read_text()
    project.write("accuracy.yaml", config + "    options: {fault: lost-head}\n")
    refused = project.command("references", "--preview", "-m", "drift")
    assert (refused.code, "Not accepted" in refused.text) == (1, True), refused
    shown = project.command("references", "--preview", "-m", "drift", "--trtllm-accept-reason=why")
    assert re.search(r"would replace .*drift-prompts.*baseline.json", shown.text), shown
    old, new = re.search(r"drift from the reference: (\S+) -> (\S+)", shown.text).groups()
    assert float(old) < 0.001 < float(new)
    assert "fault: unset -> lost-head" in shown.text
    assert files(project) == before


@pytest.mark.parametrize("workers", SERIAL_AND_XDIST)
def test_a_whole_run_prunes_only_what_it_did_not_read(project, unused, workers):
    project.write("test_foreign.py", "def test_it(): assert False")
    before = files(project)
    outcome = project.command("references", "--prune", "--yes", *workers)
    assert (outcome.code, "Files removed: 1" in outcome.text) == (0, True), outcome
    del before[unused]
    assert files(project) == before


@pytest.mark.parametrize(
    ("flags", "more", "message"),
    [
        (["-m", "drift"], {}, "-m leaves tests out"),
        (["--trtllm-shard=1/2"], {}, "--trtllm-shard leaves tests out"),
        ([], {"nightly.yaml": {"models": ["a/b"]}}, "nightly.yaml would be left out"),
        ([], {"prompts.txt": "changed\n"}, "the run ended with status 1"),
        (["--trtllm-waives=waives"], {"waives": "suites/test_drift.py SKIP (bug)"}, "did not run"),
    ],
    ids=["selection", "shard", "another config", "failure", "waiver"],
)
def test_nothing_is_pruned_after_a_partial_run(project, unused, flags, more, message):
    for name, content in more.items():
        project.write(name, content)
    before = files(project)
    outcome = project.command("references", "--prune", "--yes", *flags)
    assert (outcome.code != 0, message in outcome.text) == (True, True), outcome
    assert files(project) == before
