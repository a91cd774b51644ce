"""How a stand-alone script runs each engine. These files are copied into it, never imported.

So they import nothing of ours. Each has `engine(settings)`, a context manager that gives a
function from a batch of requests to their replies; gates/replay.py judges those.
"""
