import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("export")
def test_export(llm, llm_reference, llm_task):
    """A checkpoint's tensors are its original's, rounded; and what that rounding costs."""
    llm_reference.check(llm, llm_task)
