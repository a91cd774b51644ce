import io
import json
from types import SimpleNamespace

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.store.datasets import Datasets, checked_rows
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.benchmarks.rouge import KINDS, rouge
from pytest_trtllm.tasks.benchmarks.summarization import COLUMNS, CnnDailyMail
from tests.support.bench import Bench


@pytest.fixture(scope="module")
def articles(shared):
    return checked_rows(shared / "data/cnn_dailymail/test.jsonl", COLUMNS)


@pytest.fixture
def library(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return datasets


def bound(samples, **places):
    shape = SimpleNamespace(model_type="llama", encoder_decoder=False)
    context = SimpleNamespace(
        datasets=Datasets(Settings(**places), io.StringIO()),
        deployment=SimpleNamespace(shape=shape, spec=LLMSpec("m")),
        progress=None,
    )
    return CnnDailyMail(samples).bind(context)


def test_english_rouge_is_rouge_scores_on_every_real_article(articles):
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(KINDS)
    assert sum(not row["article"][:300].isascii() for row in articles) > 5
    for row in articles:
        lead = row["article"][:300].replace(". ", ".\n")
        expected = scorer.score(row["highlights"], lead)
        assert rouge(row["highlights"], lead) == [100 * expected[kind].fmeasure for kind in KINDS]


@pytest.mark.parametrize(
    "text",
    ["市议会决定关闭旧桥。", "北京", "コーヒーの値段が上がった。", "Мост закрыт.\nДвижение стоит."],
)
def test_identical_summaries_score_100_in_any_script(text):
    assert rouge(text, text) == [100] * 4
    assert rouge(text, "天气 хорошая") == rouge(text, "") == [0] * 4


@pytest.mark.parametrize("word", ["桥", "は", "Ёлка", "bridge"])
def test_one_word_scores_100_but_has_no_pairs(word):
    assert rouge(word, word.upper()) == [100, 0, 100, 100]


def test_partial_overlap_counts_characters_in_chinese_and_words_in_russian():
    assert rouge("关闭旧桥", "关闭新路")[0] == rouge("мост закрыт", "мост открыт")[0] == 50


def test_a_real_model_that_cannot_see_the_article_fails_the_bundled_summaries(t5):
    (task,) = suites.tasks("summarization", {"max_new_tokens": 16}, None)
    bench = Bench(t5, task)
    llm = bench.engine()
    assert bench.judge(llm).status == "passed"
    for block in llm.engine.model.decoder.block:
        block.layer[1].EncDecAttention.o.weight.data.zero_()
    verdict = bench.judge(llm)
    assert (verdict.status, verdict.gate) == ("regression", "paired"), verdict


def test_the_validation_split_is_not_passed_off_as_the_test_split(shared):
    task = bound(64, datasets=shared / "data")
    assert task.source == "64 of 600 articles of CNN/DailyMail's validation split"
    assert task.caveat == "validation split, not the test split"
    assert task.items[0].request.prompt.endswith(" TL;DR:")
    with pytest.raises(ConfigError, match="has 600 rows; lower samples"):
        bound(601, datasets=shared / "data")


@pytest.mark.parametrize("card", [True, False])
def test_a_copy_of_the_hubs_repository_gives_the_same_articles(
    shared, articles, library, tmp_path, card
):
    folder = tmp_path / "datasets" / "abisee" / "cnn_dailymail"
    whole = library.Dataset.from_list(articles)
    (folder / "3.0.0").mkdir(parents=True)
    whole.to_parquet(folder / "3.0.0" / "test-00000-of-00001.parquet")
    if card:
        files = [{"split": "test", "path": "3.0.0/test-*"}]
        header = json.dumps({"configs": [{"config_name": "3.0.0", "data_files": files}]})
        (folder / "README.md").write_text(f"---\n{header}\n---\n")
    task = bound(64, models_root=tmp_path)
    assert task.items == bound(64, datasets=shared / "data").items
    assert [item.id for item in task.items] == list(whole.shuffle(seed=0)["id"])[:64]


def test_a_folder_without_the_split_says_what_to_put_there(library, tmp_path):
    (tmp_path / "cnn_dailymail").mkdir()
    with pytest.raises(ConfigError, match=r"a folder that contains cnn_dailymail/test\.jsonl"):
        bound(1, datasets=tmp_path)
