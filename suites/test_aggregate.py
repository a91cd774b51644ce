import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("aggregate")
def test_aggregate(llm, llm_reference, llm_task):
    """A benchmark's score meets the threshold of TensorRT-LLM's own reference file."""
    llm_reference.check(llm, llm_task)
