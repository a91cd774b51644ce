"""A test for each suite that another package has registered."""

import pytest

from pytest_trtllm.tasks.suites import INSTALLED

for suite in INSTALLED:

    @pytest.mark.accuracy
    @pytest.mark.trtllm_suite(suite)
    def check(llm, llm_reference, llm_task):
        llm_reference.check(llm, llm_task)

    globals()[f"test_{suite}"] = check
