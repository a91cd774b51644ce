import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("text")
def test_text(llm, llm_reference, llm_task):
    """Text is read and written faithfully, and generation ends where it should."""
    llm_reference.check(llm, llm_task)
