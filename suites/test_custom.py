import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("custom")
def test_custom(llm, llm_reference, llm_task):
    """The user's own prompts score no lower by the user's own scorer."""
    llm_reference.check(llm, llm_task)
