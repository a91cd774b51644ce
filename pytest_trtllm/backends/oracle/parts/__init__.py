"""Changing single parts of the oracle's model, to find the one that an engine has wrong.

`sites` and `damage` hook the model so that each part has a size. `passes` runs the backward passes
that score all parts at once, and the forward passes that test a few.
"""
