import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("cnn_dailymail")
def test_cnn_dailymail(llm, llm_reference, llm_task):
    """Summaries of real news articles score no lower in ROUGE, and are as long."""
    llm_reference.check(llm, llm_task)
