"""The `text` suite, which tests tokenisation, detokenisation, streaming and stopping.

`reference` has what the oracle stored, `samples` sends the requests, `parts` has the sub-checks
that need no oracle, and `task` puts them together.
"""
