"""How the stand-alone script that `bisect` writes runs each engine.

One of these files is copied into that script, so they import nothing of ours, though a backend may
import from them. Each has `engine(settings)`, a context manager that gives a function from a batch
of requests to their replies. All are plain dicts. A request has `prompt`, `max_tokens` and
`ignore_eos`, and is decoded greedily. A reply has `text`, `tokens` and each step's `logprobs`.
"""
