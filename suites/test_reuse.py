import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("reuse")
def test_reuse(llm, llm_reference, llm_task):
    """A cached prefix gives what a cold one does, and is never taken for a similar one."""
    llm_reference.check(llm, llm_task)
