"""Reading pytest-trtllm's own YAML config, which lists models, their configurations and their
suites.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from ..core import input_limits
from ..core.capabilities import BUILT_IN
from ..core.errors import ConfigError
from ..core.frozen import freeze
from .schema import ClosedSchema, validated
from .specs import FIELDS, check_key, field_name
from .text import blank_keys, parse_yaml, prefix_errors, read_text

# The newest `version` of a config that this release reads.
FORMAT = 1
_ROW_FIELDS = ("name", "suites", "backends", "prompts")
_T = TypeVar("_T")
_BACKENDS = {name.replace("-", ""): name for name in BUILT_IN}
_BACKENDS["trtllm"] = "tensorrt-llm"


class SuiteEntry(NamedTuple):
    """One suite that a config names, with the settings written after it."""

    name: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class ConfigRow:
    """One configuration of one model, as a config file gives it.

    - `place` says where it is in the file, for messages.
    - `base` is the folder from which its relative paths start.
    - `fields` are the fields of its LLMSpec, not yet validated.
    - `suites` are the name and settings of each suite to run.
    - `backends` limits the row to these backends, unless it is empty.
    - `prompts` is the path of the user's own prompts, if any.
    - `backend` is the file's default backend, which a flag overrides. One in `fields` is not
      overridden.
    - `name` is the user's own name for the row, if any.
    """

    place: str
    base: Path
    fields: Mapping[str, Any]
    suites: Sequence[tuple[str, Mapping[str, Any]]] = (SuiteEntry("drift", {}),)
    backends: Sequence[str] = ()
    prompts: str | None = None
    backend: str | None = None
    name: str | None = None


def _snake_case(key: Any) -> str:
    """Return a key stripped, in lower case, and with underscores for its dashes."""
    return str(key).strip().lower().replace("-", "_")


def _canonical_key(key: Any) -> str:
    """Return a key in snake case, with an alias such as `tp_size` resolved to the spec's field."""
    return field_name(_snake_case(key))


def _normalise_keys(value: Any, spell: Callable[[Any], str] = _canonical_key) -> dict[str, Any]:
    """Return a copy of a mapping with each key respelled by `spell`.

    It is a ConfigError if the value is not a mapping, or if two keys get the same spelling.
    """
    if not isinstance(value, Mapping):
        shown = "nothing" if value is None else f"{value!r:.60}"
        raise ConfigError(f"found {shown}; give a mapping of keys to values")
    normalised: dict[str, Any] = {}
    for key, item in value.items():
        name = spell(key)
        if name in normalised:
            raise ConfigError(f"{name} is given twice, once as {key!r}; keep one")
        normalised[name] = item
    return normalised


def _backend_name(name: str) -> str:
    """Return the canonical name of a built-in backend, such as "tensorrt-llm" for `TensorRT-LLM` or
    `trtllm`.

    The name of another package's backend is returned unchanged.
    """
    return _BACKENDS.get(re.sub(r"[\s_-]", "", name.lower()), name)


def _parse_suite(entry: Any) -> SuiteEntry:
    """Parse an item of `suites`, which is written as `name` or as `name: {setting: value}`."""
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise ConfigError(f"a suite is {entry!r:.200}; write `name` or `name: {{setting: value}}`")
    [(name, settings)] = entry.items()
    if settings is None:
        settings = {}
    return SuiteEntry(_snake_case(name), freeze(_normalise_keys(settings, _snake_case)))


def _split_commas(value: Any) -> Any:
    """Return comma-separated text as a list of its stripped parts, and any other value
    unchanged.
    """
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


_Text = Annotated[str, Field(min_length=1)]
_Backend = Annotated[_Text, AfterValidator(_backend_name)]
_List = Annotated[list[_T], Field(min_length=1), BeforeValidator(_split_commas)]


class _ConfigFile(ClosedSchema):
    """The schema of a config file's top level."""

    version: int = Field(FORMAT, ge=1)
    backend: _Backend | None = None
    models: _List[Any]


class _RowKeys(ClosedSchema):
    """The schema of those keys of a model or a configuration that are not just fields of its
    LLMSpec.
    """

    configs: _List[Any] = Field([])
    name: _Text | None = None
    suites: _List[Annotated[Any, AfterValidator(_parse_suite)]] = Field([])
    backend: _Backend | None = None
    backends: _List[_Backend] = Field([])
    prompts: _Text | None = None


def read_config(path: Path) -> list[ConfigRow]:
    """Read a config file, and return one row for each configuration of each model, in order."""
    text = read_text(path, input_limits.SETTINGS_BYTES)
    document = parse_yaml(text, path)
    with prefix_errors(path):
        file = _parse_top_level(document)
    rows = []
    test_count = 0
    for model_number, entry in enumerate(file.models, 1):
        with prefix_errors(f"{path}, model {model_number}"):
            model = _parse_keys({"model": entry} if isinstance(entry, str) else entry)
        configs = model.pop("configs", [{}])
        for config_number, config in enumerate(configs, 1):
            place = f"{path}, model {model_number}, config {config_number}"
            with prefix_errors(place):
                fields = _merge_config(model, _parse_keys(config))
            row_fields = {name: fields.pop(name) for name in _ROW_FIELDS if name in fields}
            row = ConfigRow(place, path.parent, fields, backend=file.backend, **row_fields)
            rows.append(row)
            test_count += len(row.suites)
            input_limits.at_most(test_count, input_limits.TESTS, "tests", path)
    _refuse_blanks(text, path)
    return rows


def _parse_top_level(document: Any) -> _ConfigFile:
    """Return a config's validated top level. One that is newer than we read is a ConfigError."""
    top_level = _normalise_keys(document)
    # The version is checked first, as a newer file may well have keys that this release lacks.
    version = top_level.get("version")
    if isinstance(version, int) and version > FORMAT:
        raise ConfigError(
            f"version is {version}, and this release reads up to {FORMAT}; upgrade pytest-trtllm"
        )
    return validated(_ConfigFile, top_level)


def _parse_keys(value: Any) -> dict[str, Any]:
    """Return the mapping of a model or a configuration under canonical keys, refusing unknown ones.

    The values that belong to the row, such as `suites`, are validated and parsed. The fields of
    the spec are left for `build_spec`.
    """
    entries = _normalise_keys(value)
    for name in entries:
        check_key(name, {*FIELDS, *_RowKeys.model_fields})
    row_entries = {name: entries[name] for name in _RowKeys.model_fields if name in entries}
    parsed = validated(_RowKeys, row_entries)
    return entries | {name: getattr(parsed, name) for name in row_entries}


def _merge_config(model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's keys overridden by those of one of its configurations.

    A null `checkpoint` or `options` is a ConfigError, unless it cancels a value that the model
    sets.
    """
    if "configs" in config:
        raise ConfigError("configs belongs beside model; move it there")
    fields = model | config
    for name in ("checkpoint", "options"):
        # A script that fills in the config leaves a null where its variable is not set.
        if name in fields and fields[name] is None and model.get(name) is None:
            raise ConfigError(f"{name} is empty; give it a value or leave it out")
    return fields


def _refuse_blanks(text: str, path: Path) -> None:
    """Raise a ConfigError if a key in the config's text has nothing after its colon.

    Two blanks are allowed: among the engine's options one means None, and after a suite's name it
    means no settings.
    """
    for line, keys in blank_keys(text):
        *parents, name = [_canonical_key(key) for key in keys]
        is_suite_name = bool(parents) and parents[-1] == "suites"
        if "options" not in parents and not is_suite_name:
            raise ConfigError(
                f"{path}, line {line}: {name} is empty; give it a value or leave it out"
            )
