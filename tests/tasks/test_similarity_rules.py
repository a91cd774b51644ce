import difflib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.gates.rules import decide
from pytest_trtllm.tasks.similarity import rules as similarity
from pytest_trtllm.tasks.similarity.rules import SimilaritySample, ratio


def judge(samples, threshold):
    return decide("similarity", similarity.judge(samples, threshold))


@given(st.text(max_size=60), st.text(max_size=60))
def test_short_texts_score_as_in_tensorrt_llm(actual, expected):
    assert ratio(actual, expected) == difflib.SequenceMatcher(None, actual, expected).ratio()


@pytest.mark.parametrize("unit", ["the cat sat. ", "今天天气很好。", "Зимой тут холодно. "])
def test_one_changed_character_in_a_long_text_is_similar(unit):
    text = unit * 40
    assert judge([SimilaritySample("s", text, f"#{text[1:]}")], 0.8).measured > 0.99


def test_another_text_fails_and_both_are_shown():
    verdict = judge([SimilaritySample("request 0", "Париж", "Лондон")], 0.8)
    assert verdict.status == "regression"
    assert all(word in str(verdict) for word in ("request 0", "Париж", "Лондон"))


@pytest.mark.parametrize(
    ("actual", "status"), [("答案是北京", "passed"), ("答案是上海", "regression")]
)
def test_keywords_are_a_fallback(actual, status):
    assert (
        judge([SimilaritySample("s", "中国的首都是北京。", actual, ["北京"])], 0.8).status == status
    )


@pytest.mark.parametrize(("before", "status"), [("abcdefgh", "passed"), ("ab", "inconclusive")])
def test_texts_may_part_at_a_near_tie_if_half_was_compared(before, status):
    sample = SimilaritySample("s", "abcdefghijkl", before + "Z" * 20, before_tie=before)
    verdict = judge([sample], 0.8)
    assert verdict.status == status
    assert "near-tie" in str(verdict)


def test_empty_texts_never_pass():
    assert judge([SimilaritySample("s", "text", "")], 0.8).status == "regression"
    assert judge([SimilaritySample("s", "", "")], 0.8).status == "inconclusive"
    assert judge([], 0.8).status == "inconclusive"
