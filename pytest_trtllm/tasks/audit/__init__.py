"""The `audit` suite: the engine samples, the oracle scores the same tokens, and nothing is stored.

`task` gathers the evidence into the records of `evidence`. `search` looks for the part of the model
that explains the engine's `errors`, and also serves `pytest-trtllm locate`. `rules` judges the
result, with `sensitivity` for what a pass could have seen and `wording` for the sentences.
"""
