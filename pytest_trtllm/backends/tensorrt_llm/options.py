"""Plain keyword arguments into the release's own objects. A name that it lacks is an error."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from ...core import validation as check
from ...core.errors import ConfigError, Unsupported
from . import release


def constructed(flow: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    args_class = release.args_class(flow)
    _require(arguments, release.field_names(args_class), f"the {flow} flow's option ")
    made = {}
    for key, value in arguments.items():
        try:
            annotation = args_class.model_fields[key].annotation
            made[key] = _made(key, value, annotation) if isinstance(value, dict) else value
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{release.name()} refuses the option {key}: {error}\nCorrect it in the options"
            ) from error
    return made


def _require(values: Mapping[str, Any], known: set[str], what: str) -> None:
    for key in values:
        if key not in known:
            raise Unsupported(
                f"{release.name()} lacks {what}{key}. Leave it out, or use a release that has it. "
                f"{check.suggestion(key, known)}"
            )


def _check_keys(key: str, values: Mapping[str, Any], kinds: list[Any]) -> None:
    """A model that forbids unknown keys reports them itself. The others would drop them."""
    strict = any(getattr(kind, "model_config", {}).get("extra") == "forbid" for kind in kinds)
    known = {name for kind in kinds for name in release.field_names(kind)}
    if known and not strict:
        _require(values, known, f"the option {key}.")


def _members(annotation: Any) -> Iterator[Any]:
    yield annotation
    for member in get_args(annotation):
        yield from _members(member)


def _made(key: str, values: dict[str, Any], annotation: Any) -> Any:
    """The library turns most mappings into objects itself, but not these."""
    if key == "speculative_config":
        return _speculation(values)
    if key == "build_config":
        return _build_config(values)
    if key == "lora_config":
        return _instance(key, release.lora_config_class(), values)
    if key == "quant_config":
        llmapi = release.module("llmapi")
        names = ("quant_algo", "kv_cache_quant_algo")
        algorithms = {name: llmapi.QuantAlgo[values[name]] for name in names if values.get(name)}
        return _instance(key, llmapi.QuantConfig, {**values, **algorithms})
    _check_keys(key, values, list(_members(annotation)))
    return values


def _instance(key: str, kind: Any, values: dict[str, Any]) -> Any:
    _check_keys(key, values, [kind])
    return kind(**values)


def _speculation(values: dict[str, Any]) -> Any:
    base = release.module("llmapi.llm_args").DecodingBaseConfig
    if not hasattr(base, "from_dict"):
        return values
    config = base.from_dict(dict(values))
    fields = {key: value for key, value in values.items() if key != "decoding_type"}
    _check_keys("speculative_config", fields, [type(config)])
    return config


def _build_config(values: dict[str, Any]) -> Any:
    kind = release.module("llmapi").BuildConfig
    values, plugins = dict(values), values.get("plugin_config") or {}
    values.pop("plugin_config", None)
    if values.get("lora_config"):
        values["lora_config"] = _made("lora_config", values["lora_config"], None)
    config = _instance("build_config", kind, values)
    known = {name for name in dir(config.plugin_config) if not name.startswith("_")}
    _require(plugins, known, "the option build_config.plugin_config.")
    for name, value in plugins.items():
        setattr(config.plugin_config, name, value)
    return config
