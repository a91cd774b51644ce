"""The checks that the oracle makes of itself before it records or scores anything.

Released versions of transformers have bugs, and a reference recorded on one makes a broken engine
pass and a healthy one fail. Each check returns a sentence that says what is wrong, or None.
"""
