"""Rows that other tools wrote, in our keys, and a sample of many."""

from __future__ import annotations

import random
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from ..core.errors import ConfigError
from .text import parse_json

# OpenAI's batch files have the first, and gateways' logs the others.
_WRAPPERS = ("body", "request", "request_body", "payload")
_SPEAKERS = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model"), "assistant"
)


def reshaped(row: Mapping[str, Any]) -> dict[str, Any] | None:
    """For a row with none of our keys for a prompt. None if no other tool writes such rows."""
    for key, value in row.items():
        rest = {other: row[other] for other in row if other != key}
        if key in _WRAPPERS and isinstance(body := _parsed(value, "{"), dict):
            route = str(rest.pop("url", "") or "/completions").partition("?")[0]
            if not route.rstrip("/").endswith(("/completions", "/generate")):
                raise ConfigError(f"{route:.60} gives no completion; remove this request")
            rest.pop("method", None)
            return rest | body
        if key in ("conversations", "conversation") and isinstance(value, list):
            if media := {"image", "images", "video", "videos", "audio", "audios"} & {*rest}:
                raise ConfigError(
                    f"it has {min(media)}, and only text can be tested; remove the row"
                )
            system = [{"role": "system", "content": rest.pop("system")}] if "system" in rest else []
            turns = [*system, *map(_turn, value)]
            if turns[-1]["role"] == "assistant":
                rest["last_answer"] = turns.pop()
            return rest | {"messages": turns}
        if key == "turns" and isinstance(value, list) and isinstance(value[0], str):
            # They follow answers that the file does not have.
            rest["later_turns"] = value[1:]
            return rest | {"messages": [{"role": "user", "content": value[0]}]}
        if key == "arguments" and "doc_id" in row:
            return _harness_request(value)
    return None


def _parsed(value: Any, opening: str) -> Any:
    written = isinstance(value, str) and value.lstrip().startswith(opening)
    return parse_json(value, "the request") if written else value


def _turn(turn: Any) -> Any:
    """ShareGPT's."""
    if isinstance(turn, dict) and "role" in turn:
        return turn
    speaker = str(turn.get("from")) if isinstance(turn, dict) else ""
    if (role := _SPEAKERS.get(speaker, speaker)) not in ("system", "user", "assistant", "tool"):
        raise ConfigError(f"the turn {turn!r:.60} is not from human, gpt, system or tool; fix it")
    return {"role": role, "content": turn.get("value")}


def _harness_request(arguments: Any) -> dict[str, Any]:
    """The first of a sample's requests in lm-eval's log. The others share its context."""
    prompt: Any
    try:
        prompt, more = [*_values(_values(arguments)[0]), None][:2]
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"arguments is {arguments!r:.60}; give lm-eval's log as it is") from None
    settings = dict(more) if isinstance(more, dict) else {"continuation": more}
    settings["max_tokens"] = settings.pop("max_gen_toks", settings.get("max_tokens"))
    # A chat is a list with its JSON in it.
    chat = isinstance(prompt, list) and len(prompt) == 1
    return settings | {"prompt": _parsed(prompt[0], "[") if chat else prompt}


def _values(held: Any) -> Any:
    """Its early releases wrote lists where the later ones number their keys."""
    return [*held.values()] if isinstance(held, dict) else held


def covering(
    lengths: Sequence[int], features: Sequence[Collection[Hashable]], count: int
) -> list[int]:
    """The shortest row and the longest, one with each feature, and one from each band of length."""
    # Of all its methods, Python promises to keep only `random` the same.
    draw = random.Random(0).random
    ranked = sorted(range(len(lengths)), key=lambda index: (lengths[index], draw()))
    chosen = dict.fromkeys((ranked[-1], ranked[0]))
    seen = {feature for index in chosen for feature in features[index]}
    for index in sorted(ranked, key=lambda _: draw()):
        if not seen.issuperset(features[index]):
            chosen[index] = None
            seen.update(features[index])
    rest, bands = [index for index in ranked if index not in chosen], count - len(chosen)
    for band in range(bands):
        start, end = (len(rest) * edge // bands for edge in (band, band + 1))
        chosen[rest[start + int(draw() * (end - start))]] = None
    return sorted(chosen)
