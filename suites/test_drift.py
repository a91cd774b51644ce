import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("drift")
def test_drift(llm, llm_reference, llm_task):
    """On short prompts, next-token probabilities are as near the oracle's as rounding allows."""
    llm_reference.check(llm, llm_task)
