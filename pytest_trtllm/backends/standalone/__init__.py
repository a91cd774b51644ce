"""How a stand-alone script runs each engine. These files are copied into it.

So they import nothing of ours, though a backend may import from them. Each has `engine(settings)`,
a context manager that gives a function from a batch of requests to their replies.
"""
