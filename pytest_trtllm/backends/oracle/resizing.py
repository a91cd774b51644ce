"""Scoring rows with their images resized, or their clips resampled, as another healthy engine may.

Two good resizers or resamplers differ slightly, so their difference belongs in the noise floor.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import compress

from ..transformers.batch import Row
from .runs import PathLogprobs, Runs


def scores(
    runs: Runs, rows: Sequence[Row], kind: str, from_cache: bool = False
) -> list[PathLogprobs]:
    """Score the rows as `runs.score` does, with images resized or clips resampled otherwise."""
    are_resized = [_is_resized(runs, row) for row in rows]
    plain_rows = [row for row, is_resized in zip(rows, are_resized, strict=True) if not is_resized]
    resized_rows = list(compress(rows, are_resized))
    of_plain = iter(runs.score(kind, plain_rows, from_cache))
    with ExitStack() as patches:
        if resized_rows:
            tokenizer = runs.engine.tokenizer
            processor = tokenizer.speech if resized_rows[0].request.audio else tokenizer.vision
            patches.enter_context(processor.other_rounding())
        of_resized = iter(runs.score(f"{kind}, resized", resized_rows, from_cache))
    return [next(of_resized if is_resized else of_plain) for is_resized in are_resized]


def variant(
    runs: Runs, rows: Sequence[Row], kind: str, from_cache: bool = False
) -> dict[str, list[PathLogprobs]]:
    """Return the variant `kind` again with other resizing, or nothing if no row has any."""
    if not any(_is_resized(runs, row) for row in rows):
        return {}
    return {"other resizing": scores(runs, rows, kind, from_cache)}


def _is_resized(runs: Runs, row: Row) -> bool:
    """Return whether the row has images, or a clip that must be resampled."""
    if row.request.audio:
        return runs.engine.tokenizer.speech.needs_resampling(row.request)
    return bool(row.request.images)
