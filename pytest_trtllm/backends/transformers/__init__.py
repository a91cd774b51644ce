"""The embedded engine: a small inference engine of our own around a transformers model.

`backend` is the entry point, and `engine` the batching loop, which the oracle runs on too.
`faults` plants known bugs in it, to prove that the checks can fail.
"""
