"""The oracle: the float32 run of a model that references are recorded from.

`backend` is the entry point. `runs` and `reading` compute outputs and logprobs, and `signatures`,
`probes`, `gains` and `routing` measure how small known faults move them. `model`, `offloading`,
`spilling`, `blockwise` and `jobs` let all of that work on a model that does not fit in memory.
"""
