"""The `sampler` suite."""
