"""Drift checks under a particular load, such as long prompts or a full KV cache."""
