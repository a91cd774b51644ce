import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("lora")
def test_lora(llm, llm_reference, llm_task):
    """Each request gets its own adapter: in a mixed batch, in turn, and after an eviction."""
    llm_reference.check(llm, llm_task)
