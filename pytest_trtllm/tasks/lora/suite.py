"""Turning the settings of the `lora` suite into its tasks."""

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
from .sources import UserAdapter, slots_for, with_slots
from .variants import SEEDED_PAIR, Eviction, Fused, Mixed, Nemo, Switching

# The variants take only the prompt from each of the user's rows.
_UNUSED_KEYS = (
    "max_new_tokens", "expected", "keywords", "tools", "chat_template_kwargs",
    "continue_final_message", "add_generation_prompt", "response_format", "lora_request",
)  # fmt: skip


class AdapterTexts(Similarity):
    """Checks that a user's adapter gives the texts that they expect of it, from the file `path`."""

    def __init__(self, source: UserAdapter, path: Path, threshold: float, slots: LoraSlots) -> None:
        name, rows = f"lora-texts-{source.name}", read_prompts(path, "all")
        super().__init__(rows, threshold=threshold, adapter=source.adapter, name=name)
        self.slots = slots

    def spec_for(self, spec: LLMSpec) -> LLMSpec:
        """Return the user's spec with the suite's LoRA slots, so that its tasks share an engine."""
        return with_slots(spec, self.slots)


def from_config(
    base: Path,
    *,
    variants: Sequence[str] | None = None,
    adapters: Sequence[str | Mapping[str, Any]] = (),
    prompts: str | None = None,
    threshold: float = 0.8,
    samples: prompted.Samples = None,
) -> list[Task]:
    """Return the `lora` suite's tasks: one for each variant, and one for each adapter's `texts`.

    The default variants are those that can share one engine. Without `adapters` of the user's own,
    random ones are generated. Paths are relative to the config's folder `base`.
    """
    entries = [_adapter_entry(entry) for entry in _checked_list("adapters", adapters)]
    user_adapters = _with_unique_names([_read_adapter(base, entry) for entry in entries])
    slots, sources = slots_for(user_adapters), user_adapters or SEEDED_PAIR
    rows = read_prompts(prompted.prompts_path(base, prompts, samples, "short.jsonl"), samples)
    all_prompts = [PromptRow(row.prompt, logged=row.logged) for row in rows]
    notices: Sequence[str] = ()
    if prompts is None:
        # These variants send each prompt several times, so a few of the bundled ones are enough.
        mixed_prompts, switching_prompts = all_prompts[::4], all_prompts[1::6]
    else:
        mixed_prompts = switching_prompts = all_prompts
        notices = prompted.notices(rows, *_UNUSED_KEYS)
    by_variant: dict[str, Task] = {
        "mixed": Mixed(mixed_prompts, sources, slots),
        "switching": Switching(switching_prompts, sources, slots),
        "eviction": Eviction(all_prompts),
        "nemo": Nemo(mixed_prompts),
        "fused": Fused(mixed_prompts),
    }
    if variants is None:
        variants = ["mixed", "switching"] if user_adapters else ["mixed", "switching", "eviction"]
    check.known_keys(_checked_list("variants", variants), by_variant, "variant of lora")
    tasks = [by_variant[name] for name in dict.fromkeys(variants)]
    for task in tasks:
        task.notices = notices
    for source, entry in zip(user_adapters, entries, strict=True):
        if "texts" in entry:
            path = prompted.setting_path(base, "texts", entry["texts"])
            tasks.append(AdapterTexts(source, path, threshold, slots))
    if not tasks:
        raise ConfigError(f"variants is empty; choose from: {', '.join(by_variant)}")
    return tasks


def _checked_list(name: str, value: Any) -> Sequence[Any]:
    """Return the value of the setting `name`; raise ConfigError unless it is a list."""
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{name} is {value!r}; give a list")
    return value


def _adapter_entry(entry: Any) -> Mapping[str, Any]:
    """Return an item of the setting `adapters` as a mapping with a `path`, as it may be only that.

    Raise ConfigError for an unknown key.
    """
    settings = {"path": None, **entry} if isinstance(entry, Mapping) else {"path": entry}
    check.known_keys(settings, ("path", "name", "texts"), "key of an adapter")
    return settings


def _read_adapter(base: Path, entry: Mapping[str, Any]) -> UserAdapter:
    """Read the adapter that an item of the setting `adapters` names, relative to `base`."""
    return UserAdapter.read(prompted.setting_path(base, "path", entry["path"]), entry.get("name"))


def _with_unique_names(adapters: Sequence[UserAdapter]) -> list[UserAdapter]:
    """Return the adapters, with its position in the list appended to each name that is shared.

    Trainers give many adapters the same folder name, such as `final`.
    """
    counts = Counter(adapter.name for adapter in adapters)
    return [
        replace(adapter, name=f"{adapter.name}-{number}") if counts[adapter.name] > 1 else adapter
        for number, adapter in enumerate(adapters, 1)
    ]
