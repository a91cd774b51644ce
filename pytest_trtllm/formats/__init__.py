"""Readers of the files that users give us: configs, prompts, test lists, checkpoints and adapters.

They run only in pytest's own process, and never import torch. Bad input is a ConfigError that names
the file, the place in it, and the next step.
"""
