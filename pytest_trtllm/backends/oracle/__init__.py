"""The oracle: the float32 run of a model that references are recorded from.

`backend` is the entry point. `runs` and `reading` compute outputs and logprobs, and `signatures`,
`probes` and `routing` measure how small known faults move them. `parts` does so for each head,
matrix and expert. `model`, `offloading`, `spilling`, `blockwise` and `jobs` let all of that work on
a model that does not fit in memory.
"""
