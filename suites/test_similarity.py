import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("similarity")
def test_similarity(llm, llm_reference, llm_task):
    """From text to text, each greedy output is close to the oracle's."""
    llm_reference.check(llm, llm_task)
