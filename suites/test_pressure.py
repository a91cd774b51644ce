import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("pressure")
def test_pressure(llm, llm_reference, llm_task):
    """Requests stay right when the KV cache is too small for them all."""
    llm_reference.check(llm, llm_task)
