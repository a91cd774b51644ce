"""The `similarity` suite, which compares the engine's text with the oracle's.

`task` generates the texts, `reference` has what is stored of the expected ones, `rules` compares
them, and `near_ties` keeps the allowance for rounding from excusing a gross fault.
"""
