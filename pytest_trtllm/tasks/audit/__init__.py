"""The `audit` suite: the engine samples, the oracle scores the same tokens, and nothing is stored.

`task` sends the requests, and `scoring` gathers the records of `evidence`. `search` looks for the
part of the model that explains the engine's `errors`: it picks `candidates`, and fits them as
`suspects`. It also serves `pytest-trtllm locate`. `rules` judges the result, with `sensitivity` for
what a pass could have seen and `wording` for the sentences.
"""
