import re

import pytest
import yaml

from pytest_trtllm.core.errors import ConfigError, MissingReference
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.benchmarks import aggregate
from pytest_trtllm.tasks.task import DATA
from tests.support.bench import Bench

from .pupil import write_lines, write_news

ENTRY = {"dtype": "float32", "accuracy": 95, "num_samples": 32}


def task_of(folder, name, entries, model="school/pupil", **settings):
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({model: entries}))
    (task,) = suites.tasks("aggregate", {"file": f"{name}.yaml", **settings}, folder)
    return task


@pytest.fixture
def news(tmp_path):
    write_news(tmp_path)
    return tmp_path


def test_a_real_model_meets_its_number_and_a_broken_one_does_not(pythia, tmp_path, monkeypatch):
    monkeypatch.setattr(aggregate, "_MIN_TOKENS", 60)
    texts = [{"text": line} for line in (DATA / "summaries.jsonl").read_text().splitlines()]
    short = [{"text": "internationalisation " * 4}] * 20
    write_lines(tmp_path / "SlimPajama-6B/test.jsonl", short + texts)

    def bench(score):
        entry = {"dtype": "float32", "accuracy": score, "num_samples": 4}
        task = task_of(tmp_path, "SlimPajama-6B", [entry], str(pythia))
        return Bench(pythia, task, datasets=tmp_path)

    first = bench(1).verdict()
    assert first.status == "regression"
    honest = bench(first.measured)
    assert not honest.reference.rows
    chosen = honest.task.scored.long_enough(honest.engine()).items
    assert [int(item.id) >= 20 for item in chosen] == [True] * 4
    assert honest.verdict().status == "passed"
    assert honest.verdict("skipped-feed-forward").status == "regression"
    assert honest.verdict("nan").status == "regression"


@pytest.mark.parametrize(
    ("name", "entry", "own_data", "reason"),
    [
        ("cnn_dailymail", ENTRY, False, "not TensorRT-LLM's (unknown split, not the test split)"),
        ("cnn_dailymail", {**ENTRY, "accuracy": 0.0}, True, "which no score could miss"),
        ("json_mode_eval", ENTRY, True, "for guided decoding, which this engine lacks"),
    ],
)
def test_what_cannot_be_compared_is_inconclusive(pupil, easy, news, name, entry, own_data, reason):
    task = task_of(news, name, [entry], own_data=own_data)
    verdict = Bench(pupil, task, datasets=news if name == "cnn_dailymail" else easy).verdict()
    assert verdict.status == "inconclusive"
    assert [finding["rule"] for finding in verdict.data["findings"]] == ["obstacle"]
    assert reason in verdict.summary
    assert f"{name}.yaml, school/pupil, entry 1" in verdict.summary


def test_fewer_samples_than_the_threshold_assumes_is_inconclusive(pupil, shared, tmp_path):
    task = task_of(tmp_path, "mmlu", [{"dtype": "float32", "accuracy": 60}], own_data=True)
    verdict = Bench(pupil, task, datasets=shared / "data").verdict()
    assert verdict.status == "inconclusive"
    assert [finding["rule"] for finding in verdict.data["findings"]] == ["few-samples"]
    assert re.findall(r"\d+", verdict.summary) == ["4096", "929"]


def test_select_picks_an_entry_and_its_sampling_is_used(pupil, news):
    extra = "max_attention_window_size=960;beam_width=2"
    entries = [{"accuracy": 0}, {"accuracy": 30, "num_samples": 32, "extra_acc_spec": extra}]
    with pytest.raises(MissingReference, match="dtype: float32"):
        Bench(pupil, task_of(news, "cnn_dailymail", entries), datasets=news)
    select = {"dtype": "auto", "extra_acc_spec": extra}
    task = task_of(news, "cnn_dailymail", entries, select=select, own_data=True)
    bench = Bench(pupil, task, datasets=news)
    assert bench.spec.max_beam_width == 2
    assert [item.request.sampling.beam_width for item in bench.task.scored.items] == [2] * 32
    assert all(item.request.truncate_left for item in bench.task.scored.items)
    verdict = bench.verdict()
    assert (verdict.status, verdict.measured) == ("regression", 0)
    assert verdict.limit == pytest.approx(30 - 4 * 1.990, abs=5e-3)


def test_a_spec_selects_in_tensorrt_llms_words():
    options = {"speculative_config": {"decoding_type": "AUTO"}}
    spec = LLMSpec("m", quantization="int4", kv_cache_dtype="fp8", options=options, tp=4)
    assert list(aggregate.selectors(spec).values()) == ["auto", "W4A16", "FP8", "NGram"]
    plain = LLMSpec("m", dtype="fp16", kv_cache_dtype="auto")
    assert list(aggregate.selectors(plain).values()) == ["float16", None, None, None]
    drafted = LLMSpec("m", options={"speculative_config": {"decoding_type": "DraftTarget"}})
    assert aggregate.selectors(drafted)["spec_dec_algo"] == "Draft_Target"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("voxpopuli", {}, "voxpopuli cannot be run"),
        ("ours", {}, "unknown task 'ours'"),
        ("mmlu", {"select": {"quant": "FP8"}}, "Did you mean 'quant_algo'"),
        ("mmlu", {"select": {"extra_acc_spec": "beam_width_array=[2,3]"}}, "varies the beam"),
    ],
)
def test_bad_settings_are_refused(tmp_path, name, settings, message):
    with pytest.raises(ConfigError, match=message):
        task_of(tmp_path, name, [ENTRY], **settings)
