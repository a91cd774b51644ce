import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("passkey")
def test_passkey(llm, llm_reference, llm_task):
    """Five digits hidden anywhere in a long prompt are still found."""
    llm_reference.check(llm, llm_task)
