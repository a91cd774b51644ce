"""Choosing a seeded sample of a large file's prompts that covers their lengths and features."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from ..core.frozen import freeze
from ..core.generation import is_chat

# A template argument with more values than this is data, such as a date, and not a switch.
_MOST_SWITCH_VALUES = 8
Fields = Mapping[str, Any]


def sample(rows: Sequence[Fields], count: int) -> list[int]:
    """Return the indices of `count` rows, in order. A row has the fields of a PromptRow."""
    # References were recorded for the samples that this measure of length gives, so keep it.
    lengths = [len(str(row["prompt"])) + len(str(freeze(row["template"]))) for row in rows]
    values = defaultdict(set)
    for row in rows:
        for name, value in _template_arguments(row).items():
            values[name].add(repr(value))
    switches = {name for name in values if len(values[name]) <= _MOST_SWITCH_VALUES}
    return _covering(lengths, [_features(row, switches) for row in rows], count)


def _template_arguments(row: Fields) -> Fields:
    arguments = row["template"].get("chat_template_kwargs")
    return arguments if isinstance(arguments, Mapping) else {}


def _features(row: Fields, switches: Collection[str]) -> set[Hashable]:
    """Return what may take a request down another path of a server or a chat template."""
    prompt, response_format = row["prompt"], row.get("response_format")
    features: set[Hashable] = {type(prompt[0]).__name__, row.get("lora_request"), *row["template"]}
    if is_chat(prompt):
        for message in prompt:
            features.add((str(message["role"]), type(message.get("content")), *sorted(message)))
    for name, value in _template_arguments(row).items():
        features.add((name, repr(value) if name in switches else None))
    features.add(str(response_format.get("type")) if isinstance(response_format, Mapping) else None)
    return features


def _covering(
    lengths: Sequence[int], features: Sequence[Collection[Hashable]], count: int
) -> list[int]:
    """Choose the shortest row and the longest, one with each feature, and one a band of length."""
    # Of all its methods, Python promises to keep only `random` the same.
    draw = random.Random(0).random
    ranked = sorted(range(len(lengths)), key=lambda index: (lengths[index], draw()))
    chosen = {ranked[-1], ranked[0]}
    covered = {feature for index in chosen for feature in features[index]}
    for index in sorted(ranked, key=lambda _: draw()):
        if len(chosen) < count and not covered.issuperset(features[index]):
            chosen.add(index)
            covered.update(features[index])
    rest, bands = [index for index in ranked if index not in chosen], count - len(chosen)
    for band in range(bands):
        start, end = (len(rest) * edge // bands for edge in (band, band + 1))
        chosen.add(rest[start + int(draw() * (end - start))])
    return sorted(chosen)
