"""The pairs of nearly equal prompts on which two engines are compared."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...core.generation import Request
from ...core.llm import LLM
from ...core.sampling import SamplingConfig
from ..filler import Filler
from ..prompted import name_of
from ..task import common_length

# The names of the two stages, which are judged apart.
PROMPTS, COPYING = "prompts", "copying"
STEPS = 16
COPYING_PAIRS = 32
# A copying prompt's list has between these many tokens. On SmolLM2, a RoPE base that is 20% off
# moves the logprobs of a short prompt by a third of bfloat16's rounding, and those of such a list
# by twice the rounding. Lists of 450 tokens did no better.
_SHORTEST_LIST, _LONGEST_LIST = 160, 256
# The prompt ends with this many of the list's first tokens, which make the model copy the rest.
_CUE = 12
# Before its list, a prompt has this many other random tokens, and its twin a few more. A preamble
# of real text would change how readily the model copies, and with that the effect of a fault.
_LEAD, _SHIFT = 4, 3
# What a prompt's twin has in front. Prompts that share a template get different ones, or they
# would all be rounded alike.
_PREAMBLES = ("Note:\n", "Example:\n\n", "From the archive:\n", "Text 2.\n\n", "Draft copy:\n")


@dataclass(frozen=True)
class Twins:
    """Two `prompts`, as token ids, that differ only by a few more tokens early in the second.

    `name` is how messages refer to them, and `source` is the request that they were made from.
    `path` is the tokens along which both engines decode both prompts. It is empty until the first
    engine has chosen it.
    """

    stage: str
    name: str
    source: Request
    prompts: tuple[Sequence[int], Sequence[int]]
    path: Sequence[int] = ()

    def request(self, twin: int) -> Request:
        """Return the request of the first (0) or the second (1) twin."""
        return replace(self.source, prompt=self.prompts[twin])


class TwinMaker:
    """Makes twins in one model's token ids. `filler` has its special tokens, and some others."""

    def __init__(self, llm: LLM, filler: Filler) -> None:
        self._llm, self._filler = llm, filler
        encoded = map(llm.encode, _PREAMBLES)
        self._preambles = [ids[len(filler.first) : len(ids) - len(filler.last)] for ids in encoded]

    def of_prompts(self, requests: Sequence[Request]) -> list[Twins]:
        """Return a pair for each request. Its first twin is the request itself, as token ids."""
        pairs = []
        for index, request in enumerate(requests):
            ids = tuple(self._llm.prompt_ids(request))
            start = common_length(ids, self._filler.first)
            preamble = self._preambles[index % len(self._preambles)]
            pairs.append(_twins(PROMPTS, name_of(index, request), request, ids, start, preamble))
        return pairs

    def of_lists(self, max_length: int | None, seed: int = 0) -> list[Twins]:
        """Return pairs in which the model reads a list of random tokens and then copies it.

        To copy, it has to attend far back, which shows faults of positions and of the KV cache.
        The lists are shortened so that no request is longer than `max_length` with its output.
        """
        filler = self._filler
        vocabulary = sorted(set(filler.tokens))
        around = len(filler.first) + len(filler.last) + _LEAD + _SHIFT
        room = max_length - around - _CUE - STEPS - 1 if max_length else _LONGEST_LIST
        pairs = []
        for index in range(COPYING_PAIRS):
            # Of all its methods, Python promises to keep only `random` the same.
            draw = random.Random(f"list {seed} {index}").random
            length = _SHORTEST_LIST + (_LONGEST_LIST - _SHORTEST_LIST) * index // COPYING_PAIRS
            length = max(min(length, room), _CUE)
            shift, lead, tokens = (
                [vocabulary[int(draw() * len(vocabulary))] for _ in range(count)]
                for count in (_SHIFT, _LEAD, length)
            )
            ids = (*filler.first, *lead, *tokens, *tokens[:_CUE], *filler.last)
            request = Request(ids, SamplingConfig(max_new_tokens=STEPS))
            name, start = f"list {index} ({length} tokens)", len(filler.first) + _LEAD
            pairs.append(_twins(COPYING, name, request, ids, start, shift))
        return pairs


def _twins(
    stage: str, name: str, request: Request, ids: Sequence[int], start: int, extra: Sequence[int]
) -> Twins:
    """Return the twins of a request's `ids`. The second has the `extra` tokens at `start`."""
    return Twins(stage, name, request, (ids, (*ids[:start], *extra, *ids[start:])))
