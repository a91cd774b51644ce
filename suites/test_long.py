import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("long")
def test_long(llm, llm_reference, llm_task):
    """Nothing drifts at the limits of the model and options, or in a long unbroken decode."""
    llm_reference.check(llm, llm_task)
