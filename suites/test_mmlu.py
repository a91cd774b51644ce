import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("mmlu")
def test_mmlu(llm, llm_reference, llm_task):
    """Multiple-choice questions that were answered rightly still are."""
    llm_reference.check(llm, llm_task)
