import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("ragged")
def test_ragged(llm, llm_reference, llm_task):
    """A request gives the same among much longer and shorter ones as it does alone."""
    llm_reference.check(llm, llm_task)
