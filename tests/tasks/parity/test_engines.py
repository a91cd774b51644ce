"""`parity` on real engines: healthy ones pass, and broken ones fail."""

import pytest

from pytest_trtllm.gates.rules import decide
from pytest_trtllm.tasks.filler import Filler
from pytest_trtllm.tasks.parity import judging, measure
from pytest_trtllm.tasks.parity.task import from_config
from pytest_trtllm.tasks.parity.twins import TwinMaker
from tests.backends.transformers.test_random_weights import NARROW, synthesized
from tests.support import models
from tests.support.bench import ALPHA


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    config = {"model_type": "llama", "num_hidden_layers": 2, "torch_dtype": "bfloat16", **NARROW}
    return synthesized(tmp_path_factory.mktemp("parity") / "llama", config)


def compared_with(first):
    """Return a function that judges an engine against `first`, on eight prompts and the lists."""
    maker = TwinMaker(first, Filler.of(first))
    pairs = maker.of_prompts(from_config(models.ROOT).requests[:8]) + maker.of_lists(128)
    pairs, led = measure.lead(first, "old", pairs)

    def verdict(second):
        run = judging.ParityRun(pairs, (led, measure.follow(second, "new", pairs)))
        return decide("parity", judging.judge(run, first.deployment.shape, ALPHA))

    return verdict


@pytest.fixture(scope="module")
def verdict_on(tiny):
    compare = compared_with(models.engine(tiny, dtype="bfloat16"))
    return lambda **fields: compare(models.engine(tiny, **fields))


def rules(verdict):
    return {finding["rule"] for finding in verdict.data["findings"]}


@pytest.mark.parametrize(
    "fields", [{"dtype": "float32"}, {"dtype": "bfloat16", "options": {"attention": "eager"}}]
)
def test_other_rounding_passes(verdict_on, fields):
    verdict = verdict_on(**fields)
    assert (verdict.status, verdict.data["identical"]) == ("passed", False), verdict
    assert verdict.data["distances"]["copying"]["drift"] > 0.001
    assert "first differ at token" in str(verdict)


@pytest.mark.parametrize(
    ("fault", "rule"),
    [("bad-row", "outlier"), ("wrong-token", "not-greedy"), ("nan", "not-finite")],
)
def test_a_broken_engine_fails(verdict_on, fault, rule):
    verdict = verdict_on(dtype="bfloat16", options={"fault": fault})
    assert (verdict.status, rules(verdict)) == ("regression", {rule}), verdict
    # The steps that are left after an invalid one would make the engines look alike.
    assert ("of it systematic" in str(verdict.details)) == (rule == "outlier"), verdict


def test_a_wrong_rope_base_fails_and_the_oracle_sides_with_the_other(project, tiny):
    project.write("prompts.txt", "My order has not\nTo reset a password,\n")
    rows = [{"name": "old"}, {"name": "new", "options": {"fault": "rope-base"}}]
    model = {"model": str(tiny), "dtype": "bfloat16", "prompts": "prompts.txt"}
    model |= {"suites": [{"parity": {"against": "old"}}], "configs": rows}
    project.write("accuracy.yaml", {"backend": "transformers", "models": [model]})
    outcome = project.run("--trtllm-config=accuracy.yaml")
    assert (outcome.code, outcome.statuses) == (1, ["regression"]), outcome
    data = outcome.results[0]["data"]
    assert {finding["rule"] for finding in data["findings"]} == {"systematic"}
    assert (data["against"], data["nearer"]) == ("old", "old")
    assert not (project.folder / "references").exists()


def test_a_mixture_of_experts_passes_with_its_routing_flips(tmp_path):
    config = {"model_type": "mixtral", "num_hidden_layers": 2, "torch_dtype": "bfloat16", **NARROW}
    folder = synthesized(tmp_path, config | {"num_local_experts": 4})
    first, second = (models.engine(folder, dtype=dtype) for dtype in ("bfloat16", "float32"))
    verdict = compared_with(first)(second)
    assert verdict.status == "passed", verdict
