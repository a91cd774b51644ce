import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("beams")
def test_beams(llm, llm_reference, llm_task):
    """At each width, beam search finds the oracle's beams, and its summaries score no lower."""
    llm_reference.check(llm, llm_task)
