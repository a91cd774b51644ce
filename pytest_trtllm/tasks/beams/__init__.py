"""The `beams` suite, which tests beam search.

`task` sends the searches, `reference` has what the oracle stored for them, `rules` compares the
two, and `batch_rows` finds out whether one row of the batch is at fault.
"""
