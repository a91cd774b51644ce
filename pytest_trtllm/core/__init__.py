"""Immutable values and protocols that every other package shares.

Workers import this package under interpreters that may have little installed, so it uses only the
standard library.
"""
