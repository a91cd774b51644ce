"""What to ask a model, and how to score it."""
