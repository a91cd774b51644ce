"""Drift checks, which compare an engine's next-token probabilities with the oracle's.

One check passes through these modules, in this order:

1. `prompts` (or a workload) says which requests to send, and `plan` groups them into stages.
2. `DriftTask` is the base class of those tasks. The runner calls its `measure` and `judge`.
3. `reference` parses the stored reference and baseline, and `check` bundles them with the plan.
4. `measure` sends the requests, by way of `anchoring`, and retries an outlier.
5. `compare` turns what was measured into a `StageComparison` for each stage.
6. `judging` applies the table in `rules` to each, and adds the hints of `explain` and `naming`.
   `fitting_floor` first picks an export's floor, and `own_noise` may lower a stage's margin.
7. `refitting` extends the check to larger KV cache blocks, and to the chunks of recurrent layers.

The runner then makes one verdict of the findings. `oracle_paths`, `floors`, `signatures`,
`finer_floors` and `original_weights` record the reference beforehand.
"""
