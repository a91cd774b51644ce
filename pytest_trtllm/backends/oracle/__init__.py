"""The oracle: the float32 run of a model that references are recorded from."""
