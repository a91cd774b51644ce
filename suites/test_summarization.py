import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("summarization")
def test_summarization(llm, llm_reference, llm_task):
    """Summaries of a small set of articles score no lower in ROUGE, and are as long."""
    llm_reference.check(llm, llm_task)
