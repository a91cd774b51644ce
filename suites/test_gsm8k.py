import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("gsm8k")
def test_gsm8k(llm, llm_reference, llm_task):
    """Word problems that were solved still are, in answers as long."""
    llm_reference.check(llm, llm_task)
