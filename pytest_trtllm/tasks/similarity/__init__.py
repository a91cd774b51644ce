"""The `similarity` suite, which compares the engine's text with the oracle's."""
