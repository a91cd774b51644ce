"""The `beams` suite, which tests beam search."""
