"""The one name by which every report and message calls a check."""

from __future__ import annotations

# The drift suite's bundled prompts are stored under the task name "short".
_SUITE_OF_TASK = {"short": "drift", "short-dequantised": "drift-dequantised"}


def task_label(task: str) -> str:
    """Return the name under which a task is shown: "drift" for "short", or else its own."""
    return _SUITE_OF_TASK.get(task, task)
