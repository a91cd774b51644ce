"""`drift` and `audit` on a vision-language model, with faults planted in the embedded engine."""

import json
import re
import shutil
from dataclasses import replace

import pytest

from benchmarks.media.resizing import resize_with_torch
from pytest_trtllm import Audit, Drift, Request
from pytest_trtllm.backends.transformers.faults.images import FAULTS
from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.runner.tokenization import tokenization_faults
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.images import EXIF_LEFT_OUT
from pytest_trtllm.tasks.task import DATA
from tests.support import models, vision
from tests.support.bench import Bench, context_of, key_of
from tests.tasks.audit.rigs import best, limited

pytestmark = pytest.mark.slow
STAGES = {"text", "images"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.idefics3(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def bench(model):
    # Blocks of four let short outputs cross some.
    return Bench(model, Drift.short(max_new_tokens=8))


def statuses(verdict):
    return {name: stage["status"] for name, stage in verdict.data["stages"].items()}


def test_a_healthy_engine_passes_on_text_and_images(bench):
    assert statuses(bench.verdict()) == {"text": "passed", "images": "passed"}


def test_a_resize_that_differs_only_by_rounding_passes(bench):
    with resize_with_torch():
        verdict = bench.verdict()
    assert verdict.status == "passed"
    # It did differ from the reference, by far more than float32 does.
    assert verdict.data["stages"]["images"]["measured"] > 0.5


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_images_alone(bench, fault):
    assert statuses(bench.verdict(fault)) == {"text": "passed", "images": "regression"}


def test_the_images_are_blamed_even_if_no_text_crossed_a_large_cache_block(bench):
    llm = bench.engine("swapped-channels")
    llm.info = replace(llm.info, tokens_per_block=128, block_size_known=True)
    verdict = bench.judge(llm)
    assert statuses(verdict)["text"] == "inconclusive"
    assert verdict.data["pattern"].startswith("with images only")


def test_the_manual_lists_every_fault():
    table = (models.ROOT / "docs/images.md").read_text(encoding="utf-8").partition("| Faults |")[2]
    assert set(re.findall("`(.*?)`", table)) == set(FAULTS)


def test_a_baseline_covers_the_images(bench):
    baseline, _ = bench.accept(bench.engine())
    assert bench.judge(bench.engine(), baseline).status == "passed"
    assert statuses(bench.judge(bench.engine("swapped-channels"), baseline))["images"] != "passed"


def test_an_engine_without_images_passes_on_text_unless_they_were_asked_for(bench, monkeypatch):
    llm = limited(bench.engine(), without=["images"])
    verdict = bench.judge(llm)
    assert (verdict.status, statuses(verdict)) == ("passed", {"text": "passed"})
    monkeypatch.setattr(bench.task, "images", True)
    assert bench.judge(llm).status == "inconclusive"


def test_an_engine_that_is_known_to_ignore_exif_gets_no_such_image_by_default(bench, monkeypatch):
    llm = bench.engine("ignored-exif")
    llm.info = replace(llm.info, ignores_exif=True)
    verdict = bench.judge(llm)
    assert statuses(verdict) == {"text": "passed", "images": "passed"}
    assert EXIF_LEFT_OUT in verdict.details
    assert not tokenization_faults(llm, bench.task, bench.reference)
    monkeypatch.setattr(bench.task, "images", True)
    [misread] = tokenization_faults(llm, bench.task, bench.reference)
    assert "light-on-its-side.jpg" in misread.details[0]


def test_a_reference_depends_on_the_processor_only_with_images(model, tmp_path):
    def keys(folder):
        context = context_of(models.deployment(folder))
        tasks = Drift.short(), Drift.short(images=False)
        return [key_of(folder, "m", task.bind(context)).stem for task in tasks]

    path = shutil.copytree(model, tmp_path / "m") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_mean": [0, 0, 0]}))
    (images, text), (changed_images, changed_text) = keys(model), keys(path.parent)
    assert text == changed_text
    assert len({text, images, changed_images}) == 3


@pytest.mark.parametrize("suite", ["drift", "audit"])
def test_the_setting_images_is_honoured_or_refused(suite, pythia, tmp_path):
    with pytest.raises(ConfigError, match="images is for the bundled prompts"):
        suites.tasks(suite, {"images": False, "prompts": "mine.jsonl"}, tmp_path)
    [task] = suites.tasks(suite, {"images": True}, tmp_path)
    with pytest.raises(ConfigError, match="takes none here"):
        task.bind(context_of(models.deployment(pythia)))


def test_a_model_without_a_tower_refuses_images(model):
    llm = models.engine(model)
    llm.deployment = replace(
        llm.deployment, shape=replace(llm.deployment.shape, takes_images=False)
    )
    with pytest.raises(Unsupported, match="no vision tower"):
        llm.generate([Request("What?", images=DATA / "images" / "harbour.jpg")])


@pytest.fixture(scope="module")
def audit(model):
    return Bench(model, Audit.bundled(max_new_tokens=32))


def test_an_audit_passes_a_resize_that_differs_only_by_rounding(audit):
    with resize_with_torch():
        llm = audit.engine()
        for request in audit.task._image_requests:
            llm.engine.tokenizer.prompt_ids(request)
    verdict = audit.judge(llm)
    assert verdict.status == "passed"
    assert {line.partition(":")[0] for line in (verdict.summary, *verdict.details)} > STAGES
    # In one pool with the text, which has no noise in float32, the tower's heads were invisible.
    assert any("the loss of any one of the 8 heads" in line for line in verdict.details)


def test_an_audit_blames_the_language_model_from_the_text(audit):
    assert audit.verdict("lost-head").summary.startswith("text: layer")


def test_an_audit_says_when_it_sends_no_images(model):
    audit = Bench(model, Audit.bundled(max_new_tokens=2, requests=12))
    verdict = audit.judge(limited(audit.engine(), without=["images"]))
    assert any(line.startswith("no image was sent") for line in verdict.details)


@pytest.mark.parametrize(
    ("fault", "place", "size"),
    [("scaled-vision-matrix", "vision layer 0", 0.25), ("scaled-connector", "connector", 0.25)],
)
def test_an_audit_names_a_wrong_scale_in_the_tower_or_the_connector(audit, fault, place, size):
    verdict = audit.verdict(fault)
    assert verdict.summary.startswith(f"images: {place}")
    assert (verdict.status, best(verdict)["place"]) == ("regression", place)
    assert best(verdict)["size"] == pytest.approx(size, rel=0.2)
