"""What the oracle expects a sampler to draw from, worked out from its raw logits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from ...core.frozen import changed_fields
from ...core.generation import Request
from ...core.llm import LLM, Oracle
from ...core.sampling import OutputConfig, SamplingConfig
from ...gates.frequencies import CUTS

# A stored step: the tokens `after` which it comes, its likeliest `ids` with their `logprobs`
# under the settings and their `raw` ones, and the chances if the settings were `ignored`.
Step = Mapping[str, Any]

_GREEDY_IDS = 8
_BRANCHES = 3
_OWN_IDS = 20
# The slack is twice the worst error seen in healthy runs, and never less than this many nats.
_HEADROOM = 2.0
_LEAST_SLACK = 0.05


def record(oracle: Oracle, request: Request, encoder_decoder: bool) -> dict[str, Any]:
    """The steps of a greedy request's path, or of the likeliest starts of one that samples."""
    sampling, ends = request.sampling, oracle.info.end_ids
    seen = () if encoder_decoder else request.prompt
    if sampling.greedy:
        path = oracle.generate([request])[0].token_ids
        # Some engines count the decoder's start token, which may be the end token, as seen.
        starts = [path[:at] for at, token in enumerate(path) if not at or token not in ends]
    else:
        first = np.argsort(-_logits(oracle, request, [()], "float32")[0])[:_BRANCHES]
        starts = [(), *((int(token),) for token in first if token not in ends)]

    def run(dtype: str) -> list[tuple[Any, Any]]:
        rows = zip(_logits(oracle, request, starts, dtype), starts, strict=True)
        return [(row, _shaped(row, sampling, (*seen, *start))) for row, start in rows]

    truth = run("float32")
    steps = [_step(start, *pair, sampling) for start, pair in zip(starts, truth, strict=True)]
    noise = {}
    for dtype in oracle.dtypes:
        healthy = truth if dtype == "float32" else run(dtype)
        errors = [
            float(np.ptp(scores[step["ids"]] - step["logprobs"]))
            for step, (_, scores) in zip(steps, healthy, strict=True)
        ]
        if np.isfinite(errors).all():
            noise[dtype] = round(max(errors), 4)
    return {"prompt": list(request.prompt), "steps": steps, "noise": noise}


def _shaped(logits: Any, sampling: SamplingConfig, seen: Sequence[Any]) -> Any:
    """The logprobs after penalties and temperature."""
    scores = logits.copy()
    ids, counts = np.unique(np.array(seen, dtype=int), return_counts=True)
    scores[ids] /= sampling.repetition_penalty ** np.sign(scores[ids])
    scores[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return special.log_softmax(scores / (sampling.temperature or 1.0))


def _logits(
    oracle: Oracle, request: Request, starts: Sequence[Sequence[int]], dtype: str
) -> list[Any]:
    asked = _next_token(request.prompt, starts, OutputConfig(generation_logits=True))
    rows = [output.beams[0].generation_logits for output in oracle.generate(asked, dtype)]
    return [np.array(row[0], dtype=float) for row in rows if row]


def _next_token(
    prompt: Any, starts: Iterable[Sequence[int]], output: OutputConfig
) -> list[Request]:
    request = Request(prompt, SamplingConfig(max_new_tokens=1), output)
    return [replace(request, prefix=start) for start in starts]


def _step(start: Sequence[int], logits: Any, scores: Any, sampling: SamplingConfig) -> Step:
    ids = np.argsort(-scores, kind="stable")[: _GREEDY_IDS if sampling.greedy else max(CUTS)]
    raw = special.log_softmax(logits)
    penalised = sampling.greedy and set(changed_fields(sampling)) != {"max_new_tokens"}
    # An engine that ignores a penalty, or a bare request to sample, takes the model's favourite.
    favourite = penalised or sampling.temperature == 1
    ignored = ids == raw.argmax() if favourite else np.exp(raw[ids])
    return {
        "after": list(start),
        "ids": ids.tolist(),
        "logprobs": scores[ids].round(5).tolist(),
        "raw": raw[ids].round(3).tolist(),
        "ignored": ignored.astype(float).round(4).tolist(),
    }


def slack(llm: LLM, rows: Sequence[Mapping[str, Any]], sampling: SamplingConfig) -> float | None:
    """How far this engine may fairly move the gap between two tokens. None if that is unknown."""
    precision = llm.info.precision
    if any(precision.lowest not in row["noise"] for row in rows):
        return None
    noise = max(row["noise"][precision.lowest] for row in rows)
    if precision.quantized:
        k = llm.info.best_logprobs(_OWN_IDS)
        if not k or k < _GREEDY_IDS // 2 or "prefix" not in llm.info.features:
            return None
        scale = sampling.repetition_penalty / (sampling.temperature or 1.0)
        noise += scale * max(_own_error(llm, row, k) for row in rows)
    return _LEAST_SLACK + _HEADROOM * noise


def _own_error(llm: LLM, row: Mapping[str, Any], k: int) -> float:
    """Quantised weights give other logprobs, which is for the drift suite to judge."""
    starts = [step["after"] for step in row["steps"]]
    outputs = llm.generate(_next_token(row["prompt"], starts, OutputConfig(logprobs=k)))
    spreads = [0.0]
    for step, output in zip(row["steps"], outputs, strict=True):
        if own := output.logprobs[0]:
            # A token that the engine does not list is at most as likely as its last.
            last = min(own.values())
            pairs = zip(step["ids"], step["raw"], strict=True)
            spreads.append(np.ptp([0, *(own.get(t, min(last, raw)) - raw for t, raw in pairs)]))
    return float(max(spreads))
