import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("lm_eval")
def test_lm_eval(llm, llm_reference, llm_task):
    """lm-evaluation-harness's tasks score as they did."""
    llm_reference.check(llm, llm_task)
