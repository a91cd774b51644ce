"""The oracle's outputs and logprobs for many rows, in few passes, and so that they resume."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from ...core.errors import EngineError
from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.sampling import SamplingConfig
from ..transformers.batch import Row
from ..transformers.continuation import Continuation, top_logprobs
from ..transformers.engine import Engine, decode, output
from . import reading
from .jobs import Job, Jobs, key_of

# Far above float32's noise in a logprob, and far below any fault's.
_SAME = 2e-3
# A text that has repeated itself twice, and for so many tokens, probably goes on so.
_REPEATED = 16
# Each wrong proposal costs a pass over the whole row.
_PROPOSALS = 3
SAVE_SECONDS = 20.0
_SAVED = ("tokens", "logprobs", "chunks", "total", "finish_reason")
Steps = Sequence[Logprobs]


class Runs:
    """Of the model in one dtype."""

    def __init__(self, engine: Engine, jobs: Jobs, dtype: str) -> None:
        self.engine, self.jobs, self.dtype = engine, jobs, dtype
        # By a row's id, as far as its proposal was right.
        self._begun: dict[int, Continuation] = {}

    def _each(self, kind: str, rows: Sequence[Row], groups: Sequence[Any], run: Any) -> list[Any]:
        """By row, what `run` gives for its group."""

        def keys(rows: Sequence[Row]) -> list[str]:
            return [key_of(kind, self.dtype, row) for row in rows]

        self.jobs.finish([Job(keys(g), reading.size_of(g), partial(run, g)) for g in groups])
        return [self.jobs.results[key] for key in keys(rows)]

    def read(self, kind: str, rows: Sequence[Row], from_cache: bool = False) -> list[Steps]:
        """The logprobs along forced paths: in one pass with no padding, or in two with some."""

        def run(rows: Sequence[Row]) -> list[Steps]:
            logits = reading.in_two_passes if from_cache else reading.at_once
            return [
                top_logprobs(
                    own.log_softmax(-1), row.request.forced, row.request.output.logprobs or 0
                )
                for row, own in zip(rows, logits(self.engine, rows), strict=True)
            ]

        return self._each(kind, rows, reading.batches(self.engine, rows, 2 * from_cache), run)

    def decoded(self, rows: Sequence[Row], proposals: int = 0) -> list[GenerationOutput]:
        """While there are `proposals` left, a row may end early if it has a `_proposal`."""
        groups = reading.batches(self.engine, rows, None)
        return self._each(f"decode {proposals}", rows, groups, partial(self._decode, proposals))

    def _decode(self, proposals: int, rows: Sequence[Row]) -> list[GenerationOutput]:
        if not all(map(_only_tokens, rows)):
            return self.engine.run_batch(rows)
        key, saved = key_of("unfinished", self.dtype, proposals, rows), time.monotonic()
        states = [
            replace(self._begun.get(id(row)) or self.engine.start(row), **fields)
            for row, fields in zip(rows, self.jobs.journal.get(key, [{}] * len(rows)), strict=True)
        ]
        # Only on a CPU does a step with fewer rows take less time.
        one_by_one = self.engine.model.device.type == "cpu" and not self.jobs.shared_tokens

        def after_step(live: Sequence[Continuation]) -> None:
            nonlocal saved
            circling = [s for s in live if proposals and _proposal(s.request, s.tokens)]
            for state in circling if one_by_one or len(circling) == len(live) else ():
                state.finish_reason = "length"
            if time.monotonic() - saved >= SAVE_SECONDS:
                self.jobs.journal[key] = [{n: vars(state)[n] for n in _SAVED} for state in states]
                saved = time.monotonic()

        if live := [at for at, state in enumerate(states) if not state.finish_reason]:
            batch = self.engine.batch([rows[at].after(states[at].tokens) for at in live])
            decode(batch, batch.prefill()[:, 0], [states[at] for at in live], after_step)
        if len(rows) == 1 and states[0].logprobs:
            # With no other row there is no padding, so it need not be read again.
            truth = key_of("truth", self.dtype, reading.forcing(rows[0], states[0].tokens))
            self.jobs.keep(truth, states[0].logprobs)
        return [output(row, [state]) for row, state in zip(rows, states, strict=True)]

    def truth(self, rows: Sequence[Row], proposals: int = _PROPOSALS) -> list[GenerationOutput]:
        """Decoding only finds a path. One unpadded pass checks it, and gives its logprobs."""
        # Such a decoder takes no rows of several lengths.
        proposals *= not self.engine.model.config.is_encoder_decoder
        outputs, paths = dict(enumerate(self.decoded(rows, proposals))), {}
        for at, out in outputs.items():
            if out.logprobs and len(out.beams) == 1:
                rest = _proposal(rows[at].request, out.token_ids)
                paths[at] = reading.forcing(rows[at], (*out.token_ids, *rest))
        apart, proposed = [], []
        for at, steps in zip(paths, self.read("truth", [*paths.values()]), strict=True):
            path, beam = paths[at].request.forced, outputs[at].beams[0]
            if _apart(path, steps, beam.logprobs):
                apart.append(at)
            elif len(path) > len(beam.token_ids):
                proposed.append(at)
                self._accept(rows[at], path, steps, len(beam.token_ids))
            else:
                outputs[at] = replace(outputs[at], beams=[replace(beam, logprobs=steps)])
        if proposed:
            again = self.truth([rows[at] for at in proposed], proposals - 1)
            outputs.update(zip(proposed, again, strict=True))
        # As where RoPE depends on the length. Then the truth is a decode with no other rows.
        lone = [rows[at] for at in apart]
        alone = self._each("alone", lone, [[row] for row in lone], partial(self._decode, 0))
        outputs.update(zip(apart, alone, strict=True))
        return list(outputs.values())

    def _accept(self, row: Row, path: Sequence[int], steps: Steps, decoded: int) -> None:
        state = self._begun[id(row)] = self.engine.start(row)
        for token, step in zip(path, steps, strict=True):
            if len(state.tokens) >= decoded and step[token] < max(step.values()):
                break
            state.keep(token, None, step)


def _only_tokens(row: Row) -> bool:
    """Whether its tokens and their logprobs are all that there is to keep of it."""
    return row.request.sampling.greedy and not (row.alone or row.request.output.generation_logits)


def _proposal(request: Request, tokens: Sequence[int]) -> Sequence[int]:
    """The rest of a plain greedy path that has begun to go round in a circle."""
    total = request.sampling.max_new_tokens
    plain = request.sampling == SamplingConfig(max_new_tokens=total, ignore_eos=True)
    if plain and request.output.logprobs and not request.forced:
        for period in range(1, len(tokens) // 3 + 1):
            seen = max(_REPEATED, 2 * period)
            if tokens[-seen:] == tokens[-seen - period : -period]:
                return tuple(islice(cycle(tokens[-period:]), total - len(tokens)))
    return ()


def _apart(path: Sequence[int], read: Steps, decoded: Steps) -> bool:
    if not all(math.isfinite(step[token]) for token, step in zip(path, read, strict=True)):
        raise EngineError(
            "the model's logits are NaN or infinite even in float32, so it cannot be a reference; "
            "check its weight files, or fetch them again"
        )
    return any(abs(a[t] - b[t]) > _SAME for t, a, b in zip(path, read, decoded, strict=False))
