"""The oracle's outputs and logprobs for many rows, in few passes, and so that they resume."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from ...core.errors import EngineError
from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.sampling import SamplingConfig
from . import reading
from .batch import Row
from .continuation import Continuation, top_logprobs
from .engine import Engine, decode, output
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


@dataclass(frozen=True)
class Runs:
    """Of the model in one dtype."""

    engine: Engine
    jobs: Jobs
    dtype: str

    def _each(self, kind: str, rows: Sequence[Row], groups: Sequence[Any], run: Any) -> list[Any]:
        """By row, what `run` gives for its group."""

        def keys(rows: Sequence[Row]) -> list[str]:
            return [key_of(kind, self.dtype, row) for row in rows]

        self.jobs.finish([Job(keys(g), reading.size_of(g), partial(run, g)) for g in groups])
        return [self.jobs.results[key] for key in keys(rows)]

    def read(self, kind: str, rows: Sequence[Row], from_cache: bool = False) -> list[Steps]:
        """The logprobs along forced paths: in one pass with no padding, or in two with some."""

        def run(rows: Sequence[Row]) -> list[Steps]:
            engine = self.engine
            read = (
                reading.Prefill(engine, rows).go_on()
                if from_cache
                else reading.at_once(engine, rows)
            )
            return [
                top_logprobs(own.log_softmax(-1), asked.forced, asked.output.logprobs or 0)
                for asked, own in zip((row.request for row in rows), read, strict=True)
            ]

        return self._each(kind, rows, reading.batches(self.engine, rows, 2 * from_cache), run)

    def decoded(self, rows: Sequence[Row], proposing: bool = False) -> list[GenerationOutput]:
        """With `proposing`, a row may end early if it has a `_proposal`."""
        groups = reading.batches(self.engine, rows, None)
        run = partial(self._decode, proposing=proposing)
        return self._each(f"decode {proposing}", rows, groups, run)

    def _decode(self, rows: Sequence[Row], proposing: bool = False) -> list[GenerationOutput]:
        if not all(map(_only_tokens, rows)):
            return self.engine.run_batch(rows)
        key, saved = key_of("unfinished", self.dtype, rows), time.monotonic()
        begun = zip(rows, self.jobs.journal.get(key) or [{}] * len(rows), strict=True)
        states = [(row, replace(self.engine.start(row), **fields)) for row, fields in begun]

        # Only on a CPU does a step with fewer rows take less time.
        one_by_one = self.engine.model.device.type == "cpu" and not self.jobs.shared_tokens

        def after_step(live: Sequence[Continuation]) -> None:
            nonlocal saved
            circling = [s for s in live if proposing and _proposal(s.request, s.tokens)]
            for state in circling if one_by_one or len(circling) == len(live) else ():
                state.finish_reason = "length"
            if time.monotonic() - saved >= SAVE_SECONDS:
                self.jobs.journal[key] = [{n: vars(s)[n] for n in _SAVED} for _, s in states]
                saved = time.monotonic()

        if live := [(row, state) for row, state in states if not state.finish_reason]:
            batch = self.engine.batch([row.after(state.tokens) for row, state in live])
            decode(batch, batch.prefill()[:, 0], [state for _, state in live], after_step)
        if len(rows) == 1 and (state := states[0][1]).logprobs:
            # With no other row there is no padding, so it need not be read again.
            truth = key_of("truth", self.dtype, reading.forcing(rows[0], state.tokens))
            self.jobs.keep(truth, state.logprobs)
        return [output(row, [state]) for row, state in states]

    def truth(self, rows: Sequence[Row], proposals: int = _PROPOSALS) -> list[GenerationOutput]:
        """Decoding only finds a path. One unpadded pass checks it, and gives its logprobs."""
        outputs = dict(enumerate(self.decoded(rows, proposals > 0)))
        paths = {
            at: reading.forcing(
                rows[at], (*out.token_ids, *_proposal(rows[at].request, out.token_ids))
            )
            for at, out in outputs.items()
            if out.logprobs and len(out.beams) == 1
        }
        apart, rests = {}, dict[int, Row]()
        for at, steps in zip(paths, self.read("truth", [*paths.values()]), strict=True):
            path, beam = paths[at].request.forced, outputs[at].beams[0]
            proposed = range(len(beam.token_ids), len(path))
            wrong = next((n for n in proposed if steps[n][path[n]] < max(steps[n].values())), None)
            if _apart(path, steps, beam.logprobs):
                apart[at] = rows[at]
            elif not proposed:
                outputs[at] = replace(outputs[at], beams=[replace(beam, logprobs=steps)])
            else:
                outputs[at] = self._output(rows[at], path[:wrong], steps[:wrong])
                rests |= {at: _rest(rows[at], path[:wrong])} if wrong else {}
        for at, rest in zip(
            rests, self.truth([*rests.values()], proposals - 1) if rests else (), strict=True
        ):
            tokens, steps = outputs[at].token_ids, outputs[at].logprobs
            outputs[at] = self._output(
                rows[at], (*tokens, *rest.token_ids), (*steps, *rest.logprobs)
            )
        # As where RoPE depends on the length. Then the truth is a decode with no other rows.
        alone = self._each(
            "alone", [*apart.values()], [[row] for row in apart.values()], self._decode
        )
        return list((outputs | dict(zip(apart, alone, strict=True))).values())

    def _output(self, row: Row, tokens: Sequence[int], steps: Steps) -> GenerationOutput:
        state = self.engine.start(row)
        for token, step in zip(tokens, steps, strict=True):
            state.keep(token, None, step)
        return output(row, [state])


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


def _rest(row: Row, tokens: Sequence[int]) -> Row:
    sampling = replace(row.request.sampling, max_new_tokens=row.steps - len(tokens))
    return Row(replace(row.after(tokens).request, sampling=sampling), row.prompt)


def _apart(path: Sequence[int], read: Steps, decoded: Steps) -> bool:
    if not all(math.isfinite(step[token]) for token, step in zip(path, read, strict=True)):
        raise EngineError(
            "the model gives NaN or infinity even in float32, so it cannot be a reference; "
            "check its weights"
        )
    return any(abs(a[t] - b[t]) > _SAME for t, a, b in zip(path, read, decoded, strict=False))
