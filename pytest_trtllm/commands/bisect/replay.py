"""The check that a stand-alone script makes. The script embeds this file and gates/distance.py.

A script has only literals, so its check, requests and replies are plain dicts:

- The check has `evidence` ("text", or a level of logprobs). For texts it has a `threshold`, and
  otherwise `end_ids`, the `phases` to judge and a `limit`, which is None for a hard failure.
- A request is judged if it has `expected`: a text, or the oracle's logprobs at each step with the
  best first. It then has a healthy run's drift at each step in `floor`.
- A reply has `text`, `tokens` and `logprobs`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from ...gates.distance import EPSILON, drift, is_finite

JsonObject = Mapping[str, Any]
Pairs = Sequence[tuple[JsonObject, JsonObject]]


class JudgedStep(NamedTuple):
    """One step's drift, a healthy run's drift at that step, and a description for messages."""

    drift: float
    floor: float
    description: str


def comparable_steps(
    request: JsonObject, reply: JsonObject
) -> Iterator[tuple[int, int, Mapping[int, float]]]:
    """Yield the position, token and logprobs of each step of a reply that can be compared.

    Those are the steps up to and including the first token that is not the oracle's.
    """
    steps = zip(reply["tokens"], request["expected"], strict=False)
    for position, (token, expected) in enumerate(steps):
        logprobs = reply["logprobs"][position] if position < len(reply["logprobs"]) else {}
        yield position, token, logprobs
        if token != next(iter(expected)):
            return


def hard_failure(check: JsonObject, request: JsonObject, reply: JsonObject) -> str | None:
    """Describe a fault in a reply that rounding cannot cause, or return None if it has none.

    Such faults are NaN, a greedy token that is not the engine's best, and an end for no reason.
    """
    for position, token, actual in comparable_steps(request, reply):
        if not is_finite(actual, token):
            return f"step {position}: the logprobs are NaN or infinite"
        if token in actual and max(actual.values()) > actual[token] + EPSILON:
            return f"step {position}: token {token} is not the engine's own best"
    tokens = list(reply["tokens"])
    oracle_tokens = [next(iter(step)) for step in request["expected"]]
    if len(tokens) >= len(oracle_tokens) or tokens != oracle_tokens[: len(tokens)]:
        return None
    # An engine may or may not return the end token itself.
    last_and_next = {*tokens[-1:], oracle_tokens[len(tokens)]}
    if last_and_next & set(check["end_ids"]):
        return None
    return f"the output ends after {len(tokens)} of {len(oracle_tokens)} tokens, with no end token"


def judged_steps(check: JsonObject, pairs: Pairs) -> list[JudgedStep]:
    """Return the drift of each comparable step of the replies that is in the check's phases."""
    steps = []
    for request, reply in pairs:
        for position, token, actual in comparable_steps(request, reply):
            lacks_logprob = check["evidence"] != "tokens" and token not in actual
            phase = "prefill" if position == 0 else "decode"
            if lacks_logprob or phase not in check["phases"]:
                continue
            expected = request["expected"][position]
            rounded = {candidate: round(logprob, 3) for candidate, logprob in actual.items()}
            description = (
                f"{request['name']}, step {position}: expected {expected}, got {rounded or token}"
            )
            step_drift = drift(expected, token, actual, check["evidence"])
            steps.append(JudgedStep(step_drift, request["floor"][position], description))
    return steps


def ratio_to_floor(steps: Sequence[JudgedStep]) -> float:
    """Return the steps' total drift as a multiple of a healthy run's."""
    total_floor = sum(step.floor + EPSILON for step in steps)
    return sum(step.drift + EPSILON for step in steps) / total_floor


def text_mismatch(check: JsonObject, request: JsonObject, reply: JsonObject) -> str | None:
    """Quote both texts if a reply is not similar enough to the expected one, or else return None.

    A reply that has all the request's `keywords` passes too. If the expected text was `cut` at a
    near-tie, only that much of the reply is compared.
    """
    expected, keywords = request["expected"], request.get("keywords")
    text = reply["text"][: len(expected)] if request.get("cut") else reply["text"]
    if keywords and all(word.casefold() in reply["text"].casefold() for word in keywords):
        return None
    if SequenceMatcher(None, text, expected, autojunk=False).ratio() >= check["threshold"]:
        return None
    return f"expected {expected!r}, got {text!r}"


def verdict(check: JsonObject, pairs: Pairs) -> tuple[int, str]:
    """Judge the replies to the requests, and return the script's exit status and its message.

    The status is 1 while the fault is there, 0 once it is gone, and 2 if nothing was compared.
    """
    pairs = [(request, reply) for request, reply in pairs if "expected" in request]
    find_fault = text_mismatch if check["evidence"] == "text" else hard_failure
    for request, reply in pairs:
        fault = find_fault(check, request, reply)
        if fault:
            return 1, f"FAULT in {request['name']}: {fault}"
    if pairs and (check["evidence"] == "text" or check["limit"] is None):
        return 0, f"OK: {len(pairs)} outputs are in order"
    steps = judged_steps(check, pairs)
    if not steps:
        return 2, "No step could be compared"
    ratio = ratio_to_floor(steps)
    figures = (
        f"over {len(steps)} steps the drift is {ratio:.2f}x a healthy run's "
        f"(limit {check['limit']:.2f}x)"
    )
    if ratio <= check["limit"]:
        return 0, f"OK: {figures}"
    worst = max(steps, key=lambda step: step.drift - step.floor)
    return 1, f"FAULT: {figures}\nWorst in {worst.description}"
