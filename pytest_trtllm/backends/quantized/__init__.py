"""Quantised checkpoints: reading them, running them, and holding them against their original."""
