"""Images on the tensorrt-llm backend, with the stand-in."""

from contextlib import closing

import pytest

from pytest_trtllm import Drift
from tests.standin import fixtures, harness
from tests.support import vision
from tests.support.bench import Bench

pytestmark = pytest.mark.slow


def test_images_pass_unless_the_library_swaps_their_channels(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    folder.mkdir()
    vision.idefics3(folder)
    bench = Bench(folder, Drift.short())
    deployment = fixtures.deployment(folder)
    with harness.installed("1.3"), closing(harness.load(deployment, tmp_path)) as llm:
        verdict = bench.judge(llm)
        assert verdict.status == "passed", verdict
        assert "images" in verdict.data["stages"]
        from tensorrt_llm.inputs import utils

        load_image = utils.load_image
        monkeypatch.setattr(utils, "load_image", lambda *arguments: load_image(*arguments).flip(0))
        stages = bench.judge(llm).data["stages"]
    assert (stages["text"]["status"], stages["images"]["status"]) == ("passed", "regression")
