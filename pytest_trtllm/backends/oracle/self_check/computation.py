"""Check that equivalent ways to run the model agree to float32 rounding.

The noise floor is the spread of these same ways in half precision. If they disagree because of a
bug, the floor takes that gap for rounding, and grows until a broken engine passes.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from ....core.deployment import ModelShape
from ....core.generation import Request
from ...transformers.batch import Row
from ...transformers.engine import Engine
from .. import model as oracle_model
from .. import reading
from ..jobs import BatchJob, Jobs
from ..offloading import OffloadedModel

# Two ways may differ by this total variation distance at any step. Most models stay under 1e-5.
TOLERANCE = 1e-3
# Some, such as Pythia with its huge attention logits, amplify rounding. They may differ by this
# many times the effect of changing the last bits of their embeddings.
_ROUNDING_MULTIPLE = 20
# Each row is teacher-forced along this many tokens, of which the last few are decode steps.
_STEPS = 8
_DECODE_STEPS = 3
_USUAL_LENGTH = 24
# The decode steps cross the end of a sliding window or a recurrent chunk, if it is this near.
_NEAR_BOUNDARY = 256
_CHUNK_SETTINGS = ("chunk_size", "mamba_chunk_size")
_TEXT = (
    "The ferry leaves at seven, and the crossing takes about two hours in calm weather. Most of "
    "the passengers stay on deck to watch the lighthouse, while others buy coffee or read a book."
)
_EAGER = "eager attention"
_DECODE = "decoding from the KV cache"
_BATCHED = "a padded batch"
_ROUNDING = "rounding alone"


def disagreement(offloaded: OffloadedModel, engine: Engine, shape: ModelShape) -> str | None:
    """Return a sentence about a way to run the model that disagrees with a plain forward pass.

    The ways are eager attention, decoding from the KV cache and a padded batch. None means that all
    agree to within float32 rounding.
    """
    first_try = distances(offloaded, engine, shape, seed=0)
    suspects = [way for way, distance in first_try.items() if distance > _limit(first_try)]
    if not suspects:
        return None
    # Even float32 rounding can cause a routing flip. A bug shows on other tokens too.
    second_try = distances(offloaded, engine, shape, seed=1)
    for way in suspects:
        if second_try.get(way, 0.0) > _limit(second_try):
            return (
                f"in float32, {way} moves the token probabilities by up to {first_try[way]:.2%} "
                f"from those of a plain forward pass, where rounding explains "
                f"{_limit(first_try):.2%}"
            )
    return None


def _limit(by_way: Mapping[str, float]) -> float:
    """Return the largest distance that rounding explains, given the distances of each way."""
    return max(TOLERANCE, _ROUNDING_MULTIPLE * by_way.get(_ROUNDING, 0.0))


def distances(
    offloaded: OffloadedModel, engine: Engine, shape: ModelShape, seed: int
) -> Mapping[str, float]:
    """Return how far each way to run the model is from one unpadded pass, on random tokens.

    Each value is the largest total variation distance at any step. The mapping is empty if the
    plain pass gives NaN or infinity.
    """
    long_row, short_row = _rows(engine, shape, seed)
    eager = partial(oracle_model.eager_attention, engine.model)
    nudged = partial(_nudged_embeddings, engine.model)
    logits = _run_interleaved(
        offloaded,
        {
            "long": (partial(reading.in_one_pass, engine, [long_row]), nullcontext),
            "short": (partial(reading.in_one_pass, engine, [short_row]), nullcontext),
            _ROUNDING: (partial(reading.in_one_pass, engine, [long_row]), nudged),
            _EAGER: (partial(reading.in_one_pass, engine, [long_row]), eager),
            _DECODE: (partial(_prefill_and_decode, engine, [long_row]), nullcontext),
            _BATCHED: (partial(_prefill_and_decode, engine, [long_row, short_row]), nullcontext),
        },
    )
    plain = torch.cat([logits.pop("long"), logits.pop("short")]).softmax(-1)
    if not plain.isfinite().all():
        # The weights are at fault, and not the library. Recording says so.
        return {}
    return {way: _distance(other.softmax(-1), plain[: len(other)]) for way, other in logits.items()}


def _nudged_embeddings(model: Any) -> ExitStack:
    """Change the embeddings by one unit in the last place, until the returned stack closes."""

    def nudge(_: Any, arguments: Any, output: Any) -> Any:
        """Return an embedding's output times 1 plus float32's epsilon."""
        return output * (1 + torch.finfo(torch.float32).eps)

    hooks = ExitStack()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            hooks.enter_context(module.register_forward_hook(nudge))
    return hooks


def _distance(probabilities: Any, expected: Any) -> float:
    """Return the largest total variation distance over the steps. A step with NaN counts as 1."""
    by_step = (probabilities - expected).abs().sum(-1) / 2
    return float(by_step.nan_to_num(nan=1.0).max())


def _rows(engine: Engine, shape: ModelShape, seed: int) -> list[Row]:
    """Return a long and a short teacher-forced row of random tokens, so no next token is certain.

    The long row's decode steps cross the end of a small sliding window or recurrent chunk.
    """
    config = engine.model.config.get_text_config()
    boundaries = [getattr(config, name, None) for name in _CHUNK_SETTINGS]
    # Some configs state a window that no layer uses.
    if getattr(config, "layer_types", None):
        boundaries.append(getattr(config, "sliding_window", None))
    near_boundaries = [
        size for size in boundaries if isinstance(size, int) and size <= _NEAR_BOUNDARY
    ]
    length = max([_USUAL_LENGTH, *(size + _DECODE_STEPS for size in near_boundaries)])
    # LongRoPE and dynamic scaling change their frequencies beyond these lengths, by design.
    length = min(length, shape.original_max_positions or length, shape.max_positions or length)
    steps = min(_STEPS, length // 2)
    vocabulary = engine.tokenizer.raw.encode(_TEXT, add_special_tokens=False)
    draw = partial(random.Random(seed).choices, vocabulary)
    # Whisper's prompts are never padded.
    short_length = length - steps if shape.takes_audio else min(3, length - steps)
    prompts = [tuple(draw(k=size)) for size in (length - steps, short_length)]
    return [
        reading.teacher_forced(engine.row(Request(prompt)), draw(k=steps)) for prompt in prompts
    ]


def _prefill_and_decode(engine: Engine, rows: Sequence[Row]) -> list[Any]:
    """Return each row's logits along its forced path, the last few from single decode steps."""
    paths = [row.request.forced[:-1] for row in rows]
    prefilled = max(len(paths[0]) - _DECODE_STEPS, 0)
    batch = engine.batch([row.extended(row.request.forced[:prefilled]) for row in rows])
    logits = [batch.prefill(prefilled + 1)]
    for position in range(prefilled, len(paths[0])):
        logits.append(batch.step([path[position] for path in paths])[:, None])
    return list(torch.cat(logits, dim=1))


def _run_interleaved(
    offloaded: OffloadedModel, ways: Mapping[str, tuple[Callable[[], list[Any]], Callable[[], Any]]]
) -> dict[str, Any]:
    """Run each way, and return by its name the logits of all its rows, concatenated.

    A way is a function that returns logits by row, and one that returns the context to run it in.
    All the ways share each transfer of an offloaded layer.
    """
    jobs = Jobs()
    jobs.shared_tokens = len(ways) if offloaded.streamed else 0
    with patch.object(offloaded, "before_streamed", jobs.yield_turn):
        jobs.finish(
            [
                BatchJob([name], 1, partial(_concatenated, run), changes)
                for name, (run, changes) in ways.items()
            ]
        )
    return {name: jobs.results[name] for name in ways}


def _concatenated(run: Callable[[], list[Any]]) -> list[Any]:
    """Call `run`, and return a list whose one item is its tensors joined along the first axis."""
    return [torch.cat(run())]
