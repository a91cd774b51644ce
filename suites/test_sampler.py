import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("sampler")
def test_sampler(llm, llm_reference, llm_task):
    """Seeds repeat, and each sampling setting has its effect, alone and in a mixed batch."""
    llm_reference.check(llm, llm_task)
