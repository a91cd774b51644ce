"""Whole runs on a vision-language model: what they store, and what they say was not tested."""

import json

import pytest

from pytest_trtllm.core.media import Media
from pytest_trtllm.tasks.task import DATA
from tests.support import vision

pytestmark = pytest.mark.slow
UNSEEN = "images (suite drift or audit, with images)"


def logged(file):
    part = {"type": "image_url", "image_url": {"url": file.data_url}}
    content = [part, {"type": "text", "text": f"What is {file.digest[:4]}?"}]
    return {"model": "ours", "messages": [{"role": "user", "content": content}]}


def test_a_run_says_whether_it_sent_images_and_stores_none(project):
    model = vision.idefics3(project.folder / "tiny")
    files = [Media.of("image", path) for path in sorted((DATA / "images").iterdir())]
    project.write("log.jsonl", "\n".join(json.dumps(logged(file)) for file in files))
    row = {"model": str(model), "backend": "transformers", "dtype": "float32"}

    def run(*settings, flags=()):
        suites = [{"drift": setting} for setting in settings]
        project.write("accuracy.yaml", {"models": [row | {"suites": suites}]})
        return project.run("--trtllm-config=accuracy.yaml", *flags)

    outcome = run({"images": False}, {"prompts": "log.jsonl"}, flags=["--trtllm-record"])
    assert (outcome.code, outcome.statuses) == (0, ["recorded"] * 2), outcome
    assert "no check ran" not in outcome.text
    assert UNSEEN not in outcome.text
    written = [*project.folder.glob("references/*/*"), *project.folder.glob("report/*.*")]
    assert len(written) > 2
    for file in files:
        assert not any(file.data_url[-60:] in path.read_text() for path in written)

    # The default task has only a reference without images, as an earlier release recorded it.
    outcome = run({})
    assert (outcome.code, outcome.statuses) == (0, ["passed"]), outcome
    assert "the reference has no images" in outcome.text
    assert UNSEEN in outcome.text
