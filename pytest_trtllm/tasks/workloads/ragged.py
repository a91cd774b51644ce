"""The `ragged` workload: very different lengths in one batch, and each request also alone.

Requests end at different steps, so the batch shrinks through every size around a CUDA graph's.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from ...core.llm import EngineInfo
from ...core.validation import Checked
from ..drift.driver import Coverage, Runs, Stage
from ..task import Context, JudgeInputs, at_least
from . import length_boundaries
from .filler import Item, Workload

_USUAL_GRAPHS = (1, 2, 4, 8, 16)
_SHORTEST = 2
_BATCHED = "in a batch only, as each request is right alone: padding, masks or CUDA graphs"
_LEAST_STEPS = 8
# An overlap scheduler learns of an ending a step late.
_STEPS_AT_A_SIZE = 2


@dataclass(eq=False)
class Ragged(Workload, Checked):
    name = "ragged"

    max_length: Annotated[int, at_least(64)] = 448
    max_requests: Annotated[int, at_least(8)] = 65

    def prepare(self, context: Context) -> None:
        stated = partial(length_boundaries.counts, context.deployment.spec, "cuda_graph_config")
        graphs = {*_USUAL_GRAPHS, *stated("batch_sizes"), *stated("max_batch_size")}
        self.sizes = sorted({size + offset for size in graphs for offset in (-1, 0, 1)} - {0})
        sizes = [size for size in self.sizes if size <= self.max_requests]
        steps = [
            _LEAST_STEPS + _STEPS_AT_A_SIZE * sum(size > rank for size in sizes)
            for rank in range(max(sizes))
        ]
        room = length_boundaries.room(context.deployment, self.max_length)
        longest, last = max(room - steps[0], _SHORTEST), len(steps) - 1
        lengths = [_SHORTEST + (longest - _SHORTEST) * n**2 // last**2 for n in range(last + 1)]
        # Length, place in the batch and time of ending have nothing to do with each other.
        pairs = zip(_shuffled(lengths, "lengths"), _shuffled(steps, "steps"), strict=True)
        self.items = [Item(f"ragged {index}", *pair) for index, pair in enumerate(pairs)]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        if info.max_batch_size == 1:
            return "the engine runs one request at a time; raise its batch size to test batches"
        return super().obstacle(info, inputs)

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        everyone = range(len(self.items))
        # Together first, as afterwards a prefix cache would spare the engine the ragged prefill.
        return [
            Stage("together", [everyone], sign=_BATCHED),
            Stage("alone", [[index] for index in everyone]),
        ]

    def coverage(self, info: EngineInfo, runs: Runs, inputs: JudgeInputs) -> Coverage:
        pairs = zip(self.items, runs["together"].requests, strict=True)
        lengths = [item.length for item, request in pairs if request.steps] or [0]
        widest = min(len(lengths), info.max_batch_size or len(lengths))
        offered = ", ".join(str(size) for size in reversed(self.sizes) if size <= widest)
        notes = [
            f"{len(lengths)} prompts of {min(lengths)} to {max(lengths)} tokens were submitted at "
            f"once, to end in batches of {offered}; the engine does not tell how it batched them"
        ]
        if beyond := [str(size) for size in self.sizes if size > widest]:
            cause = "the engine's batch size" if widest < len(lengths) else "max_requests"
            notes.append(f"Not reached: batches of {', '.join(beyond)}, which are above {cause}")
        return Coverage(notes)


def _shuffled(values: Sequence[int], seed: str) -> list[int]:
    draw = random.Random(seed).random
    return sorted(values, key=lambda _: draw())
