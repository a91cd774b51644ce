import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("rerank")
def test_rerank(llm, llm_reference, llm_task):
    """A reranker's scores are the oracle's, up to rounding."""
    llm_reference.check(llm, llm_task)
