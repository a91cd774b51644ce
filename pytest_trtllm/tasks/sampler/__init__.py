"""The `sampler` suite, which tests temperature, top-k, top-p, penalties and seeds.

`reference` has the distributions that the oracle expects under each setting, `task` draws tokens
from the engine, `trials` judges one setting's draws, and `frequencies` has the statistical test.
"""
