"""The statistics and rules that several checks share. Nothing here calls an engine."""
