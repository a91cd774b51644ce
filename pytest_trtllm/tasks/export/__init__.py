"""The `export` suite, which compares a quantised checkpoint with its original.

`task` has the two checks. `rules` judges the checkpoint's tensors, and `cost_rules` what the
quantisation costs on a text.
"""
