"""From the lora suite's settings to its tasks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core import validation as check
from ...core.errors import ConfigError
from ...core.spec import LLMSpec, LoraSlots
from ...formats.prompts import PromptRow, read_prompts
from .. import prompted
from ..similarity.task import Similarity
from ..task import Task
from . import variants as situations
from .sources import Given, room_for, with_room


class Texts(Similarity):
    """The texts that a user expects of their adapter."""

    def __init__(self, given: Given, path: Path, threshold: float, room: LoraSlots) -> None:
        name, rows = f"lora-texts-{given.name}", read_prompts(path, "all")
        super().__init__(rows, threshold=threshold, adapter=given.path, name=name)
        self.room = room

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        return with_room(spec, self.room)


def from_config(
    base: Path,
    *,
    variants: Sequence[str] | None = None,
    adapters: Sequence[str | Mapping[str, Any]] = (),
    prompts: str | None = None,
    threshold: float = 0.8,
    samples: prompted.Samples = None,
) -> list[Task]:
    """By default, the variants that can share one engine."""
    entries = [_entry(entry) for entry in _listed("adapters", adapters)]
    places = [(prompted.anchored(base, "path", one["path"]), one.get("name")) for one in entries]
    given = _named([Given.at(*place) for place in places])
    room, sources = room_for(given), given or situations.PAIR
    notices: Sequence[str] = ()
    rows = read_prompts(prompted.chosen(base, prompts, samples, "short.jsonl"), samples)
    asked = some = few = [PromptRow(row.prompt, logged=row.logged) for row in rows]
    if prompts is None:
        some, few = asked[::4], asked[1::6]
    else:
        unused = ("max_new_tokens", "expected", "keywords", "tools", "chat_template_kwargs")
        flags = ("continue_final_message", "add_generation_prompt")
        notices = prompted.notices(rows, *unused, *flags, "response_format", "lora_request")
    known: dict[str, Task] = {
        "mixed": situations.AdapterDrift("lora-mixed", situations.together(some, sources), room),
        "switching": situations.Switching(few, sources, room),
        "eviction": situations.Eviction(asked),
        "nemo": situations.nemo(some),
        "fused": situations.Fused(some),
    }
    wanted = [*known][: 2 if given else 3] if variants is None else _listed("variants", variants)
    check.known_keys(wanted, known, "variant of lora")
    tasks = [known[name] for name in dict.fromkeys(wanted)]
    for task in tasks:
        task.notices = notices
    tasks += [
        Texts(one, prompted.anchored(base, "texts", entry["texts"]), threshold, room)
        for one, entry in zip(given, entries, strict=True)
        if "texts" in entry
    ]
    if not tasks:
        raise ConfigError(f"variants is empty; choose from: {', '.join(known)}")
    return tasks


def _listed(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{name} is {value!r}; give a list")
    return value


def _entry(entry: Any) -> Mapping[str, Any]:
    found = {"path": None, **entry} if isinstance(entry, Mapping) else {"path": entry}
    check.known_keys(found, ("path", "name", "texts"), "key of an adapter")
    return found


def _named(given: Sequence[Given]) -> list[Given]:
    """Trainers give many adapters the same last name, such as `final`."""
    counts = Counter(one.name for one in given)
    return [
        replace(one, name=f"{one.name}-{number}") if counts[one.name] > 1 else one
        for number, one in enumerate(given, 1)
    ]
