"""The search for the known fault that best explains an engine's logprobs.

A signature is a fault's effect at one small size, so it fits a large fault badly. The search runs
the model with each candidate fault at several sizes instead. `search.py` has the procedure,
`candidates.py` what it tries, `trials.py` the forward passes, and `misfit.py` the statistics.
"""
