"""The lora suite passes healthy engines, fails broken ones, and says what it could not show."""

import functools
import json
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.core.spec import LLMSpec, LoraSlots
from pytest_trtllm.store.adapters import make_adapter
from pytest_trtllm.store.fingerprints import Fingerprints
from pytest_trtllm.tasks.drift.prompts import Drift
from pytest_trtllm.tasks.lora.suite import from_config
from pytest_trtllm.tasks.task import Context
from tests.standin import harness
from tests.support import models
from tests.support.bench import Bench

REUSE = {"kv_cache_config": {"enable_block_reuse": True}}
VARIANTS = ["mixed", "switching", "eviction", "nemo"]


def rules(verdict):
    return [finding["rule"] for finding in verdict.data["findings"]]


def task(variant, **settings):
    (only,) = from_config(Path(), variants=[variant], **settings)
    return only


@pytest.fixture(scope="module")
def bench(tiny, tmp_path_factory):
    # As token ids, which get no prefix: in this tokenizer the bundled one is slow to read.
    prompts = tmp_path_factory.mktemp("prompts") / "ids.jsonl"
    rows = [{"input_ids": list(range(step, 40 * step, step))} for step in (1, 2, 3)]
    prompts.write_text("\n".join(map(json.dumps, rows)))

    def made(variant):
        if variant == "short":
            return Bench(tiny("llama"), Drift.short(), lora={"gpu": 2, "cpu": 3})
        own = {} if variant == "eviction" else {"prompts": str(prompts)}
        return Bench(tiny("llama"), task(variant, **own), dtypes=DTYPES)

    return functools.cache(made)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_healthy_engine_passes(bench, variant, dtype):
    verdict = bench(variant).verdict(dtype=dtype)
    assert verdict.status == "passed", verdict
    assert "nearer to each adapter than the base model" in str(verdict)


def test_a_trained_model_passes_its_bundled_reference_unless_its_floor_is_high(pythia):
    bench = Bench(pythia, task("mixed"), name="pythia-14m")
    assert bench.verdict(dtype="float16").status == "passed"
    assert rules(bench.verdict(dtype="bfloat16")) == ["high-floor"]


@pytest.mark.parametrize(
    ("fault", "variant", "blind", "blamed"),
    [
        ("ignored-alpha", "mixed", "short", "with adapter"),
        ("swapped-adapters", "mixed", "switching", "with adapter"),
        ("stale-adapter", "eviction", "mixed", "in call [45]"),
        ("cache-ignores-adapter", "switching", "short", "in call [234]"),
    ],
)
def test_each_fault_fails_its_variant_and_escapes_others(bench, fault, variant, blind, blamed):
    options = REUSE if "cache" in fault else None
    verdict = bench(variant).verdict(fault, options, dtype="bfloat16")
    assert verdict.status == "regression", verdict
    assert re.search(blamed, str(verdict)), verdict
    for other in {blind, "short"}:
        assert bench(other).verdict(fault, options).status == "passed"


def test_a_scale_that_is_a_little_off_is_named(pythia):
    bench = Bench(pythia, task("mixed"), name="pythia-14m")
    llm = bench.engine(dtype="float16")
    install = llm.engine.adapters.install
    llm.engine.adapters.install = lambda changes: install(
        {name: replace(change, alpha=change.alpha * 0.97) for name, change in changes.items()}
    )
    verdict = bench.judge(llm)
    assert (verdict.status, verdict.data["fault"]) == ("regression", "lora-scale"), verdict
    assert re.search(r"LoRA scale .* 0\.9", verdict.summary), verdict


def test_switching_says_whether_it_met_a_prefix_cache(bench):
    warm = bench("switching").verdict(options=REUSE)
    assert warm.status == "passed"
    assert "the adapter that came back reused" in str(warm)
    assert "does not report prefix cache hits" in str(bench("switching").verdict())


@pytest.mark.parametrize(
    ("fields", "rule", "reason"),
    [
        ({"lora": None}, "obstacle", "takes no adapters"),
        ({"max_batch_size": 2}, "coverage", "could not share a batch"),
    ],
)
def test_a_batch_that_was_not_mixed_is_no_pass_and_says_why(bench, fields, rule, reason):
    verdict = bench("mixed").verdict(**fields)
    assert (verdict.status, rules(verdict)) == ("inconclusive", [rule])
    assert reason in verdict.summary


def test_one_slot_cannot_mix_two_adapters(tiny, tmp_path):
    (tmp_path / "one.txt").write_text("Hello\n")
    mixed = task("mixed", prompts=str(tmp_path / "one.txt"))
    verdict = Bench(tiny("llama"), mixed, lora={"gpu": 1}).verdict()
    assert (verdict.status, rules(verdict)) == ("inconclusive", ["coverage"])
    assert "could not share a batch" in verdict.summary


def test_an_adapter_that_changes_nothing_is_no_pass(tiny, tmp_path):
    paths = [make_adapter(tmp_path / f"{z}", tiny("llama"), zero=z).path for z in (False, True)]
    (tmp_path / "one.txt").write_text("Hello\n")
    mixed = task("mixed", adapters=paths, prompts=str(tmp_path / "one.txt"))
    verdict = Bench(tiny("llama"), mixed).verdict()
    assert (verdict.status, rules(verdict)) == ("inconclusive", ["coverage"])
    assert "nearer to the adapter True" in verdict.summary


@pytest.mark.parametrize(
    ("release", "variant", "evidence"), [("1.0", "mixed", "chosen"), ("1.3", "eviction", "top-k")]
)
def test_on_the_stand_in_for_tensorrt_llm(bench, tiny, tmp_path, release, variant, evidence):
    # Before 1.3, CUDA graphs leave the adapters out.
    options = {"cuda_graph_config": None} if release < "1.3" else {}
    spec = replace(bench("mixed").spec, backend="tensorrt-llm", device="auto", options=options)
    deployment = replace(models.deployment(tiny("llama")), spec=spec)
    with harness.installed(release), closing(harness.load(deployment, tmp_path)) as llm:
        verdict = bench(variant).judge(llm)
    assert (verdict.status, verdict.data["evidence"]) == ("passed", evidence), verdict


def test_adapters_that_cuda_graphs_leave_out_are_a_regression(bench, tiny, tmp_path):
    spec = replace(bench("mixed").spec, backend="tensorrt-llm", device="auto")
    deployment = replace(models.deployment(tiny("llama")), spec=spec)
    with harness.installed("1.2"), closing(harness.load(deployment, tmp_path)) as llm:
        assert bench("mixed").judge(llm).status == "regression"


def test_an_adapters_content_is_in_the_key_and_its_path_is_not(tiny, tmp_path):
    def identity(name, seed):
        adapter = make_adapter(tmp_path / name, tiny("llama"), seed=seed)
        context = Context(
            models.deployment(tiny("llama")), None, Fingerprints(tmp_path), tmp_path, None
        )
        return task("mixed", adapters=[adapter.path]).bind(context).identity()

    assert identity("a", 0) == identity("b", 0) != identity("c", 1)


def test_the_default_variants_share_one_engine_and_the_users_room_is_kept():
    def specs(**fields):
        return {t.name: t.spec_for(LLMSpec("m", **fields)) for t in from_config(Path())}

    assert list(specs()) == ["lora-mixed", "lora-switching", "lora-eviction"]
    assert len(set(specs().values())) == 1
    own = LoraSlots(max_rank=32, targets=["qkv_proj"], gpu=8)
    rooms = [spec.lora for spec in specs(lora=own).values()]
    assert rooms == [own, own, LoraSlots(max_rank=8, targets=["qkv_proj"], gpu=2, cpu=3)]
    assert [task("fused").spec_for(LLMSpec("m", tp=tp)).tp for tp in (1, 4)] == [2, 4]


def test_the_room_for_users_adapters_is_read_from_them(tiny, tmp_path):
    make_adapter(tmp_path / "a/final", tiny("llama"), rank=4, targets=["q_proj"])
    make_adapter(tmp_path / "b/final", tiny("llama"), rank=16, targets=["up_proj"])
    (tmp_path / "texts.jsonl").write_text(json.dumps({"prompt": "a", "expected": "b"}))
    adapters = [{"path": f"{name}/final", "texts": "texts.jsonl"} for name in "ab"]
    tasks = from_config(tmp_path, adapters=adapters)
    assert [t.name for t in tasks[2:]] == ["lora-texts-final-1", "lora-texts-final-2"]
    wanted = LoraSlots(max_rank=16, targets=["q_proj", "up_proj"], gpu=2, cpu=2)
    assert {t.spec_for(LLMSpec("m")).lora for t in tasks} == {wanted}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variants": ["evicton"]}, "Did you mean 'eviction'"),
        ({"variants": []}, "variants is empty"),
        ({"adapters": "a"}, "give a list"),
        ({"adapters": ["nowhere"]}, "nowhere/adapter_config.json"),
        ({"adapters": [{"path": "a", "text": "t"}]}, "Did you mean 'texts'"),
        ({"adapters": ["a", "a.nemo"]}, "one format"),
    ],
)
def test_bad_settings(tiny, tmp_path, settings, message):
    for name in ("a", "a.nemo"):
        make_adapter(tmp_path / name, tiny("llama"))
    with pytest.raises(ConfigError, match=message):
        from_config(tmp_path, **settings)
