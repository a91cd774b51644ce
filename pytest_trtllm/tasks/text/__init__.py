"""The `text` suite."""
