import pytest


@pytest.mark.accuracy
@pytest.mark.trtllm_suite("json_schema")
def test_json_schema(llm, llm_reference, llm_task):
    """JSON fits its schema and holds the right values, guided where the engine can guide."""
    llm_reference.check(llm, llm_task)
