import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("speculation")
def test_speculation(llm, llm_reference, llm_task):
    """Speculative decoding gives the right tokens, and accepts as many drafts as it did."""
    llm_reference.check(llm, llm_task)
