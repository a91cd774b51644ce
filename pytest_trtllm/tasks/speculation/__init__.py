"""The `speculation` suite, which tests speculative decoding and its acceptance rate."""
