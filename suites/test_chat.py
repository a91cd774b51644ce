import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("chat")
def test_chat(llm, llm_reference, llm_task):
    """The server's template and parsers do what the model's template says."""
    llm_reference.check(llm, llm_task)
