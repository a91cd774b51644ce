"""The tasks, which say what to ask a model and how to judge its answers. Start at task.py."""
