"""The check of a stand-alone script, which holds this file and distance.py as they are.

Requests and replies are plain dicts. A request that has `expected` is judged: against a text, or
against the oracle's logprobs at each step, with the drift of a healthy run in `floor`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from ...gates.distance import EPSILON, drift, is_finite

Plain = Mapping[str, Any]
Pairs = Sequence[tuple[Plain, Plain]]


def compared(request: Plain, reply: Plain) -> Iterator[tuple[int, int, Mapping[int, float]]]:
    """Steps are comparable up to and including the first token that is not the oracle's."""
    for at, (token, expected) in enumerate(zip(reply["tokens"], request["expected"], strict=False)):
        yield at, token, reply["logprobs"][at] if at < len(reply["logprobs"]) else {}
        if token != next(iter(expected)):
            return


def broken(check: Plain, request: Plain, reply: Plain) -> str | None:
    """What no rounding can excuse."""
    for at, token, actual in compared(request, reply):
        if not is_finite(actual, token):
            return f"step {at}: the logprobs are NaN or infinite"
        if token in actual and max(actual.values()) > actual[token] + EPSILON:
            return f"step {at}: token {token} is not the engine's own best"
    tokens, path = list(reply["tokens"]), [next(iter(step)) for step in request["expected"]]
    ends = {*tokens[-1:], *path[len(tokens) : len(tokens) + 1]} & set(check["end_ids"])
    if len(tokens) < len(path) and tokens == path[: len(tokens)] and not ends:
        return f"the output ends after {len(tokens)} of {len(path)} tokens, with no end token"
    return None


def drifts(check: Plain, pairs: Pairs) -> list[tuple[float, float, str]]:
    """Each judged step's drift, floor and description."""
    found = []
    for request, reply in pairs:
        for at, token, actual in compared(request, reply):
            lacking = check["evidence"] != "tokens" and token not in actual
            if lacking or ("decode" if at else "prefill") not in check["phases"]:
                continue
            expected = request["expected"][at]
            seen = {t: round(value, 3) for t, value in actual.items()} or token
            where = f"{request['name']}, step {at}: expected {expected}, got {seen}"
            found.append(
                (drift(expected, token, actual, check["evidence"]), request["floor"][at], where)
            )
    return found


def over_floor(steps: Sequence[tuple[float, float, str]]) -> float:
    floor = sum(step[1] + EPSILON for step in steps)
    return sum(step[0] + EPSILON for step in steps) / floor


def dissimilar(check: Plain, request: Plain, reply: Plain) -> str | None:
    """An expected text is `cut` where a healthy engine may fairly go another way."""
    expected, words = request["expected"], request.get("keywords")
    text = reply["text"][: len(expected)] if request.get("cut") else reply["text"]
    if words and all(word.casefold() in reply["text"].casefold() for word in words):
        return None
    if SequenceMatcher(None, text, expected, autojunk=False).ratio() >= check["threshold"]:
        return None
    return f"expected {expected!r}, got {text!r}"


def verdict(check: Plain, pairs: Pairs) -> tuple[int, str]:
    """An exit status: 1 while the fault is there, 0 once it is gone, 2 if that is not known."""
    pairs = [(request, reply) for request, reply in pairs if "expected" in request]
    fault = dissimilar if check["evidence"] == "text" else broken
    for request, reply in pairs:
        if found := fault(check, request, reply):
            return 1, f"FAULT in {request['name']}: {found}"
    if pairs and (check["evidence"] == "text" or check["limit"] is None):
        return 0, f"OK: {len(pairs)} outputs are in order"
    steps = drifts(check, pairs)
    if not steps:
        return 2, "No step could be compared"
    figures = (
        f"over {len(steps)} steps the drift is {over_floor(steps):.2f}x a healthy run's "
        f"(limit {check['limit']:.2f}x)"
    )
    if over_floor(steps) <= check["limit"]:
        return 0, f"OK: {figures}"
    return 1, f"FAULT: {figures}\nWorst in {max(steps, key=lambda s: s[0] - s[1])[2]}"
