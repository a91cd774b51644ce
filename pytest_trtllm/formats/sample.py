"""Choosing a reproducible sample of a large file's prompts that covers their lengths and
features.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from ..core.content_parts import media_kind, parts_of
from ..core.frozen import freeze
from ..core.generation import is_chat
from .prompt_fields import PromptFields

# A template argument with more values than this is data, such as a date, and not a switch.
_MOST_SWITCH_VALUES = 8


def sample(rows: Sequence[PromptFields], count: int) -> list[int]:
    """Return the sorted indices of `count` rows that cover the prompts' lengths and features.

    The same rows always give the same sample.
    """
    # References were recorded for the samples that this measure of length gives, so keep it.
    lengths = [len(str(row.prompt)) + len(str(freeze(row.template))) for row in rows]
    values_by_name = defaultdict(set)
    for row in rows:
        for name, value in _template_kwargs(row).items():
            values_by_name[name].add(repr(value))
    switches = {
        name for name, values in values_by_name.items() if len(values) <= _MOST_SWITCH_VALUES
    }
    return covering_sample(lengths, [_features(row, switches) for row in rows], count)


def _template_kwargs(row: PromptFields) -> Mapping[str, Any]:
    """Return the row's `chat_template_kwargs`, or an empty mapping if it has no valid ones."""
    arguments = row.template.get("chat_template_kwargs")
    return arguments if isinstance(arguments, Mapping) else {}


def _features(row: PromptFields, switches: Collection[str]) -> set[Hashable]:
    """Return the traits of a row that may take it down another path of a server or chat template.

    They are the kind of prompt, the adapter, the shapes of its messages, its images, its template
    arguments and its response format. Only for the arguments in `switches` does the value count.
    """
    prompt: Any = row.prompt
    features: set[Hashable] = {type(prompt[0]).__name__, row.lora_request, *row.template}
    if is_chat(prompt):
        for message in prompt:
            features.add((str(message["role"]), type(message.get("content")), *sorted(message)))
        if files := sum(bool(media_kind(part)) for turn in prompt for part in parts_of(turn)):
            features.add("one file" if files == 1 else "several files")
    for name, value in _template_kwargs(row).items():
        features.add((name, repr(value) if name in switches else None))
    if isinstance(row.response_format, Mapping):
        features.add(str(row.response_format.get("type")))
    else:
        features.add(None)
    return features


def covering_sample(
    lengths: Sequence[int], features: Sequence[Collection[Hashable]], count: int
) -> list[int]:
    """Return the sorted indices of `count` rows, given each row's length and features.

    The shortest and the longest row are chosen first, and then rows that add a feature. The rest
    are divided by length into equal bands, and one is drawn from each with a fixed seed.
    """
    # `random` is the only method whose results Python promises to keep the same.
    draw = random.Random(0).random
    by_length = sorted(range(len(lengths)), key=lambda index: (lengths[index], draw()))
    chosen = {by_length[-1], by_length[0]}
    covered = {feature for index in chosen for feature in features[index]}
    shuffled = sorted(by_length, key=lambda _: draw())
    for index in shuffled:
        if len(chosen) < count and not covered.issuperset(features[index]):
            chosen.add(index)
            covered.update(features[index])
    remaining = [index for index in by_length if index not in chosen]
    band_count = count - len(chosen)
    for band in range(band_count):
        start = len(remaining) * band // band_count
        end = len(remaining) * (band + 1) // band_count
        chosen.add(remaining[start + int(draw() * (end - start))])
    return sorted(chosen)
