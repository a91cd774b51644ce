import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("embedding")
def test_embedding(llm, llm_reference, llm_task):
    """An embedding model's vectors are the oracle's, up to rounding."""
    llm_reference.check(llm, llm_task)
