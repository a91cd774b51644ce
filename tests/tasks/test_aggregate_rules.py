import math
from dataclasses import replace

import pytest
import yaml

from pytest_trtllm.core.errors import ConfigError, MissingReference
from pytest_trtllm.formats.accuracy_references import SELECTORS, read_accuracy_references
from pytest_trtllm.gates.rules import apply, decide
from pytest_trtllm.tasks.benchmarks.aggregate_rules import HYPOTHESES, RULES, AggregateScore

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"


@pytest.fixture
def upstream(shared):
    return shared / "formats" / "accuracy-references"


def threshold(folder, task, model, **selectors):
    entry = read_accuracy_references(folder / f"{task}.yaml").pick(model, selectors)
    return replace(HYPOTHESES[task], **entry.overrides).threshold(entry.score)


@pytest.mark.parametrize(
    ("task", "margin", "theta"),
    [
        ("cnn_dailymail", 1.990, 2.571),
        ("mmlu", 1.817, 2.747),
        ("gsm8k", 3.203, 4.841),
        ("gpqa_diamond", 8.266, 12.495),
        ("json_mode_eval", 11.631, 17.582),
        ("humaneval", 4.793, 6.195),
        ("zero_scrolls", 3.172, 4.099),
        ("SlimPajama-6B", -1.589, 2.164),
        ("mmmu", 3.877, 5.861),
        ("passkey_retrieval_64k", 0, 0),
        ("passkey_retrieval_128k", 0, 0),
    ],
)
def test_thresholds_are_tensorrt_llms(task, margin, theta):
    assert 50 - HYPOTHESES[task].threshold(50) == pytest.approx(margin, abs=5e-4)
    assert HYPOTHESES[task].theta == pytest.approx(theta, abs=5e-4)


def test_every_entry_of_every_real_file_is_found_unless_an_earlier_one_hides_it(upstream):
    found = hidden = 0
    for path in upstream.glob("*.yaml"):
        references = read_accuracy_references(path)
        for model, entries in yaml.safe_load(path.read_text()).items():
            first = {}
            for number, stored in enumerate(entries, 1):
                selectors = {key: stored.get(key, unset) for key, unset in SELECTORS.items()}
                place, winner = first.setdefault(tuple(selectors.values()), (number, stored))
                entry = references.pick(model, selectors)
                assert entry.place == f"{path.name}, {model}, entry {place}"
                assert entry.score == winner.get("accuracy", winner.get("wer"))
                assert replace(HYPOTHESES[path.stem], **entry.overrides).theta > 0
                found, hidden = found + 1, hidden + (place != number)
    assert found == 399
    assert hidden >= 1


def test_overrides_and_lower_is_better_in_real_files(upstream):
    beams = threshold(upstream, "cnn_dailymail", "gpt2", extra_acc_spec="beam_width=256")
    assert beams == pytest.approx(29.422 - 4 * 1.990, abs=5e-3)
    assert threshold(upstream, "longbench_v2", LLAMA) == pytest.approx(21.907, abs=1e-3)
    perplexity = threshold(upstream, "SlimPajama-6B", "Llama-3-8B-Instruct-Gradient-1048k")
    assert perplexity == pytest.approx(7.663 + 1.589, abs=1e-3)
    model = "nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-FP8"
    wer = threshold(upstream, "voxpopuli", model, quant_algo="FP8", kv_cache_quant_algo="FP8")
    assert wer == pytest.approx(8.910, abs=1e-3)


def test_an_absent_selector_is_no_wildcard(upstream):
    with pytest.raises(MissingReference, match=r"for \{dtype: bfloat16\}. It has: \{\}; "):
        threshold(upstream, "mmlu", LLAMA, dtype="bfloat16")
    with pytest.raises(MissingReference, match="has no model 'llama'"):
        threshold(upstream, "mmlu", "llama")


@pytest.mark.parametrize(
    ("task", "score", "reference", "status"),
    [
        ("mmlu", 66.36, 68.17, "passed"),
        ("mmlu", 66.35, 68.17, "regression"),
        ("mmlu", math.nan, 68.17, "regression"),
        ("mmlu", 0, 0.0, "inconclusive"),
        ("json_mode_eval", 50, 11, "inconclusive"),
        ("passkey_retrieval_64k", 100, 100, "passed"),
        ("passkey_retrieval_64k", 95, 100, "regression"),
        ("passkey_retrieval_64k", 0, 0, "inconclusive"),
        ("SlimPajama-6B", 9.25, 7.663, "passed"),
        ("SlimPajama-6B", 9.26, 7.663, "regression"),
    ],
)
def test_verdicts(task, score, reference, status):
    findings = apply(RULES, AggregateScore("score", score, reference, HYPOTHESES[task]))
    assert decide("", findings).status == status


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should map models"),
        ("m: 3", "lists of entries.*m is 3; it should be a valid list"),
        ("m: [{}]", "entry 1: accuracy is None"),
        ("m: [{accuracy: '68,2'}]", "accuracy is '68,2'"),
        ("m: [{accuracy: 5, quant_alg: FP8}]", "Did you mean 'quant_algo'"),
        ("m: [{accuracy: 5, alpha: 5}]", "alpha is 5"),
        ("m: [{accuracy: 5, num_samples: 0}]", "num_samples is 0"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "mmlu.yaml").write_text(text)
    with pytest.raises(ConfigError, match=rf"mmlu\.yaml.*{message}"):
        threshold(tmp_path, "mmlu", "m")
