"""Building an LLMSpec from the keys of a config row, a marker or the command line."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from ..core.spec import LLMSpec, short_name
from .llm_options import SPELLINGS, SourcedValues, checked_field, for_engine_flow, split_options
from .optimum import is_optimum, optimum_options
from .text import prefix_errors, read_yaml_frozen

FIELDS = frozenset(field.name for field in dataclasses.fields(LLMSpec)) - {"server_id"}
_SPELLINGS = {**SPELLINGS, "extra_llm_api_options": "options"}


@dataclasses.dataclass(frozen=True)
class _Options:
    """A row's LLM options, split into the spec's `fields` that they set and the `others`.

    `source` is what messages call them: their file, or "options" if they were written in the row.
    """

    source: str
    fields: SourcedValues
    others: dict[str, Any]


def field_name(key: Any) -> Any:
    """Return the LLMSpec field that a key or its alias stands for, such as `tp` for
    `Tensor-Parallel-Size`.

    A key that stands for no field is returned unchanged.
    """
    snake_case = str(key).strip().lower().replace("-", "_")
    return snake_case if snake_case in FIELDS else _SPELLINGS.get(snake_case, key)


def check_key(name: Any, known: Collection[str] = FIELDS) -> None:
    """Raise a ConfigError with a suggestion unless the key is known, by default as a field of
    LLMSpec.
    """
    check.one_of("key", name, known, _SPELLINGS)


def build_spec(fields: Mapping[str, Any], base: Path) -> LLMSpec:
    """Return the validated LLMSpec for a row's keys, including the fields that its options set.

    Relative paths start from `base`, the folder of the file that names them. It is a ConfigError
    if the row and its options contradict each other.
    """
    row = _parse_fields(fields, base)
    options = _parse_options(row.values.pop("options", {}), base)
    option_fields = options.fields.values
    world_size = option_fields.pop("world_size", None)
    if "model" in option_fields and "model" in row.values:
        _check_same_model(row.values, option_fields.pop("model"), options.source)
    for name, value in option_fields.items():
        row.put(name, value, f"{options.fields.keys[name]} in {options.source}")
    if "model" not in row.values:
        raise ConfigError("no model is named; give a path, a hub id or a folder under the root")
    llm_options: Mapping[str, Any] = options.others
    if row.values.get("flow") == "engine":
        llm_options = for_engine_flow(llm_options)
    spec = LLMSpec(**row.values, options=llm_options)
    if world_size not in (None, spec.world_size):
        raise ConfigError(
            f"{options.source} asks for {world_size} GPUs (world_size), but tp={spec.tp} x "
            f"pp={spec.pp} is {spec.world_size}; make them agree"
        )
    return spec


def _parse_fields(fields: Mapping[str, Any], base: Path) -> SourcedValues:
    """Return a row's validated values by spec field, without nulls and with local model paths made
    absolute.

    An unknown key is a ConfigError. `options` is passed on unvalidated, as it may be a file's name.
    """
    row = SourcedValues()
    for key, value in fields.items():
        name = field_name(key)
        check_key(name)
        if value is None:
            continue
        if name in ("model", "checkpoint") and isinstance(value, str | os.PathLike):
            value = _resolve_local_path(os.fspath(value), base)
        if name != "options":
            value = checked_field(name, value, key)
        if name == "launcher":
            value = tuple(_resolve_program(word, base) for word in value)
        row.put(name, value, key)
    return row


def _parse_options(value: Any, base: Path) -> _Options:
    """Parse a row's `options`: a mapping, or the path of a YAML file relative to `base`.

    They may be TensorRT-LLM's own options, or an optimum-benchmark config.
    """
    source = "options"
    if isinstance(value, str | os.PathLike):
        path = base / os.path.expanduser(value)  # noqa: PTH111 - Path's raises for an unknown user
        source = str(path)
        base = path.parent
        value = read_yaml_frozen(path)
    if not isinstance(value, Mapping | None):
        raise ConfigError(f"{source} contains {value!r:.60}; give a mapping of LLM options")
    options = value or {}
    with prefix_errors(source):
        if is_optimum(options):
            options = optimum_options(options, base, source)
        fields, others = split_options(options)
    if "model" in fields.values:
        fields.values["model"] = _resolve_local_path(fields.values["model"], base)
    return _Options(source, fields, others)


def _check_same_model(row: Mapping[str, Any], options_model: str, source: str) -> None:
    """Raise a ConfigError unless the model that the options name is the row's model or checkpoint.

    Only the last parts of the names are compared, so that a local copy matches its hub model.
    """
    row_models = [str(row[name]) for name in ("model", "checkpoint") if name in row]
    short_names = [short_name(model).lower() for model in row_models]
    if short_name(options_model).lower() not in short_names:
        raise ConfigError(
            f"{source} is for the model {options_model!r}, but the row names "
            f"{' and '.join(row_models)}; to judge it against {row['model']}'s references, set "
            f"checkpoint: {options_model}"
        )


def _resolve_local_path(name: str, base: Path) -> str:
    """Return a model's name as a path from `base`, if it is written as a path or a model is there.

    Any other name is returned unchanged, to be looked up in the models root and on the hub.
    """
    # Path's own methods raise for an unknown user or an overlong name, and os.path's do not.
    path = base / os.path.expanduser(name)  # noqa: PTH111
    configs = ("config.json", "decoder/config.json")
    has_model = bool(name) and any(os.path.isfile(path / file) for file in configs)  # noqa: PTH113
    if has_model or name.startswith((".", "/", "~")):
        return os.path.normpath(path)
    return name


def _resolve_program(word: str, base: Path) -> str:
    """Return a word of a launcher as a path from `base`, if it has a slash and names a file there.

    Links are not followed, as a virtual environment's Python is a link to another Python.
    """
    path = os.path.normpath(base / os.path.expanduser(word))  # noqa: PTH111
    return path if "/" in word and os.path.isfile(path) else word  # noqa: PTH113
