import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("audit")
def test_audit(llm, llm_reference, llm_task):
    """No single head, matrix or expert explains the error in the tokens that the engine samples."""
    llm_reference.check(llm, llm_task)
