import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("parity")
def test_parity(llm, llm_reference, llm_task):
    """The engine gives the same logprobs as another one, up to rounding."""
    llm_reference.check(llm, llm_task)
