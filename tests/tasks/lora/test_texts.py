"""Expected texts, from an adapter that is trained here to say them."""

import json

import peft
import pytest
import torch

from pytest_trtllm.backends.tokenizer import Tokenizer
from pytest_trtllm.backends.transformers import loading
from pytest_trtllm.core.statistics.similarity import SimilarityStats
from pytest_trtllm.tasks.lora.suite import from_config
from tests.support.bench import Bench

TEXTS = {
    "中国的首都": "是北京，一座古城。",
    "日本の首都": "は東京です。",
    "Столица России": " — это Москва.",
}
CITIES = ["北京", "東京", "Москва"]


def differing(verdict):
    """Return how many texts are under the threshold, in a verdict that fails for that."""
    assert (verdict.status, verdict.limit) == ("regression", 0.8)
    assert [finding["rule"] for finding in verdict.data["findings"]] == ["dissimilar"]
    measures = [first for first, *_ in SimilarityStats.from_data(verdict.data).measures]
    count = sum(measure.whole < 0.8 and not measure.has_keywords for measure in measures)
    assert f"{count} of 3" in verdict.summary
    return count


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, use_rslora=True, target_modules="all-linear")
    model = peft.get_peft_model(loading.load_model(str(tiny("llama")), "float32"), config)
    tokenizer = Tokenizer(str(tiny("llama")), False)
    rows = [torch.tensor([*tokenizer.encode(p + text), 256]) for p, text in TEXTS.items()]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    labels[:, 0] = -100
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.005)
    for _ in range(100):
        optimizer.zero_grad()
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
    folder = tmp_path_factory.mktemp("capitals")
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def verdict(tiny, trained, tmp_path):
    def judged(expected, keywords=((),) * 3, fault=None):
        rows = [
            {"prompt": prompt, "expected": text, "keywords": words, "max_new_tokens": 40}
            for prompt, text, words in zip(TEXTS, expected, keywords, strict=True)
        ]
        (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
        adapters = [{"path": str(trained), "texts": "texts.jsonl"}]
        (task,) = from_config(tmp_path, variants=[], adapters=adapters)
        return Bench(tiny("llama"), task).verdict(fault)

    return judged


def test_the_adapter_says_its_texts_and_not_without_its_alpha(verdict):
    healthy = verdict(TEXTS.values())
    assert (healthy.status, healthy.data["ratios"]) == ("passed", (1, 1, 1))
    broken = verdict(TEXTS.values(), [[city] for city in CITIES], "ignored-alpha")
    assert differing(broken) == 3


def test_other_wording_passes_only_by_its_keywords(verdict):
    others = [
        "当然就在北京了",
        "といえば東京になります",
        " находится в городе Москва, как известно",
    ]
    assert differing(verdict(others)) == 3
    rescued = verdict(others, [[city.upper()] for city in CITIES])
    assert (rescued.status, str(rescued).count("has its keywords")) == ("passed", 3)
    assert differing(verdict(others, [["上海"], ["東京"], ["Москва"]])) == 1
