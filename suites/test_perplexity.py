import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("perplexity")
def test_perplexity(llm, llm_reference, llm_task):
    """Real text is as likely as the oracle finds it."""
    llm_reference.check(llm, llm_task)
