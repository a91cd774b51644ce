"""The `chat` suite."""
