"""Quantised checkpoints: reading them, simulating them, and comparing them with their original.

`checkpoint`, `layouts` and `numbers` read the files. `simulation` rounds activations and the KV
cache. `comparison` looks for damage, with the help of `matrices`, `declarations` and `rotation`.
"""
