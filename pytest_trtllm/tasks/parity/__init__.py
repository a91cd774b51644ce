"""The `parity` suite, which compares two engines with each other and needs no reference.

Two healthy engines round differently, and in bfloat16 that is as large as many faults. So each
prompt is sent twice, the second time behind a few more tokens (`twins`). That changes all the
rounding, but hardly changes what a fault does. Both engines decode both twins along the same tokens
(`measure`), and the part of their difference that recurs in the twin is systematic (`comparison`).
`rules` judges it, and `nearer` asks the oracle which engine is right.
"""
