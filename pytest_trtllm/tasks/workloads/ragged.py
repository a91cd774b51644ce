"""The `ragged` workload: very different lengths in one batch, and each request also alone.

Requests end at different steps, so the batch shrinks through every size around a CUDA graph's.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from ...core.llm import EngineInfo
from ...core.validation import Checked
from .. import length_boundaries
from ..drift.comparison import StageComparison
from ..drift.plan import Coverage, Stage
from ..drift.workload import Workload
from ..filler import Item
from ..task import Context, JudgeInputs, at_least

_USUAL_GRAPH_SIZES = (1, 2, 4, 8, 16)
_SHORTEST_PROMPT = 2
_BATCHED = "in a batch only, as each request is right alone: padding, masks or CUDA graphs"
_MINIMUM_STEPS = 8
# An overlap scheduler learns of an ending a step late, so the batch stays this long at each size.
_STEPS_PER_BATCH_SIZE = 2


@dataclass(eq=False)
class Ragged(Workload, Checked):
    """Checks drift in a batch of very different lengths that shrinks, and on each request alone.

    `max_length` caps a prompt with its output, in tokens, and `max_requests` caps the batch.
    """

    name = "ragged"

    max_length: Annotated[int, at_least(64)] = 448
    max_requests: Annotated[int, at_least(8)] = 65

    def prepare(self, context: Context) -> None:
        """Plan requests that end so that the batch has each size around a CUDA graph's."""
        spec = context.deployment.spec
        graph_sizes = set(_USUAL_GRAPH_SIZES)
        for option in ("batch_sizes", "max_batch_size"):
            graph_sizes.update(length_boundaries.option_values(spec, "cuda_graph_config", option))
        around_graphs = {size + offset for size in graph_sizes for offset in (-1, 0, 1)}
        self.batch_sizes = sorted(around_graphs - {0})
        sizes = [size for size in self.batch_sizes if size <= self.max_requests]
        steps = [
            _MINIMUM_STEPS + _STEPS_PER_BATCH_SIZE * sum(size > rank for size in sizes)
            for rank in range(max(sizes))
        ]
        room = length_boundaries.room(context.deployment, self.max_length)
        spread = max(room - steps[0], _SHORTEST_PROMPT) - _SHORTEST_PROMPT
        last = len(steps) - 1
        lengths = [_SHORTEST_PROMPT + spread * rank**2 // last**2 for rank in range(len(steps))]
        # Length, place in the batch and time of ending have nothing to do with each other.
        pairs = zip(_shuffled(lengths, "lengths"), _shuffled(steps, "steps"), strict=True)
        self.items = [Item(f"ragged {index}", *pair) for index, pair in enumerate(pairs)]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why the engine cannot run this workload, such as a batch size of 1, or None."""
        if info.max_batch_size == 1:
            return "the engine runs one request at a time; raise its batch size to test batches"
        return super().obstacle(info, inputs)

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        """Return two stages: all the requests in one batch, and then each of them alone."""
        indices = range(len(self.items))
        # Together first, as afterwards a prefix cache would spare the engine the ragged prefill.
        return [
            Stage("together", [indices], diagnosis=_BATCHED, control="alone"),
            Stage("alone", [[index] for index in indices]),
        ]

    def coverage(
        self, info: EngineInfo, comparisons: Mapping[str, StageComparison], inputs: JudgeInputs
    ) -> Coverage:
        """Return notes on the batch sizes that were and were not reached. None bars a pass."""
        pairs = zip(self.items, comparisons["together"].requests, strict=True)
        lengths = [item.length for item, request in pairs if request.steps] or [0]
        widest = min(len(lengths), info.max_batch_size or len(lengths))
        reached = ", ".join(str(size) for size in reversed(self.batch_sizes) if size <= widest)
        notes = [
            f"{len(lengths)} prompts of {min(lengths)} to {max(lengths)} tokens were submitted at "
            f"once, to end in batches of {reached}; the engine does not report how it batched them"
        ]
        if unreached := [str(size) for size in self.batch_sizes if size > widest]:
            cause = "the engine's batch size" if widest < len(lengths) else "max_requests"
            notes.append(f"Not reached: batches of {', '.join(unreached)}, which are above {cause}")
        return Coverage(notes)


def _shuffled(values: Sequence[int], seed: str) -> list[int]:
    """Return the values in a random order that the seed fixes in every version of Python."""
    draw = random.Random(seed).random
    return sorted(values, key=lambda _: draw())
