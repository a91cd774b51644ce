"""Refuses tests that describe one server in two ways.

For a server, a spec only declares what runs. If two specs that reach the same server declare
different settings, one of them would sign off a configuration that was never tested.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ..core.errors import ConfigError
from ..core.spec import LLMSpec, section

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class _Declaration:
    """The settings that the test named `test` declares for its server."""

    test: str
    served_model: str | None
    settings: dict[str, Any]


class ServerDeclarations:
    """The configuration that each server of a run has been declared to have."""

    def __init__(self) -> None:
        self._by_server = defaultdict[object, list[_Declaration]](list)

    def add(self, spec: LLMSpec, test: str) -> None:
        """Note a test's declaration, and raise ConfigError if an earlier test's disagrees."""
        if not spec.url and not spec.server:
            return
        new = _Declaration(test, spec.options.get("served_model"), _fixed_settings(spec))
        declarations = self._by_server[_server_identity(spec)]
        for earlier in declarations:
            # A gateway has several engines behind one URL, each under its own model name.
            both_named = earlier.served_model and new.served_model
            if both_named and earlier.served_model != new.served_model:
                continue
            for setting, value in new.settings.items():
                if earlier.settings.get(setting, value) != value:
                    raise _conflict(spec, setting, earlier, new)
        if not any(
            (earlier.served_model, earlier.settings) == (new.served_model, new.settings)
            for earlier in declarations
        ):
            declarations.append(new)


def _server_identity(spec: LLMSpec) -> object:
    """Return a value that is equal for specs that reach the same URL or run the same command."""
    if spec.url:
        return spec.address
    values = vars(spec) | {"model": _model(spec), "checkpoint": spec.checkpoint or _model(spec)}
    placeholders = _PLACEHOLDER.findall(" ".join(spec.server))
    return tuple(spec.server), tuple(str(values.get(name)) for name in placeholders)


def _model(spec: LLMSpec) -> str:
    """Return the spec's model as "name@revision", or as its name alone if it has no revision."""
    return f"{spec.model}@{spec.revision}" if spec.revision else spec.model


def _fixed_settings(spec: LLMSpec) -> dict[str, Any]:
    """Return the settings that a server keeps for as long as it runs.

    `max_seq_len` and `max_batch_size` are not among them, as a client can stay below the server's.
    """
    unquantised_cache = spec.kv_cache_dtype in ("auto", spec.dtype)
    settings = {
        "checkpoint": spec.checkpoint,
        "model": spec.checkpoint or _model(spec),
        "dtype": spec.dtype,
        "quantization": spec.quantization,
        "kv_cache_dtype": None if unquantised_cache else spec.kv_cache_dtype,
        "tp": spec.tp,
        "pp": spec.pp,
        "ep": spec.ep,
        "flow": spec.flow,
    }
    # Leaving one of these out says nothing of the server.
    optional = {
        "device": None if spec.device == "auto" else spec.device,
        "max_num_tokens": spec.max_num_tokens,
        "max_input_len": spec.max_input_len,
        "tokens_per_block": section(spec, "kv_cache_config").get("tokens_per_block"),
    }
    return settings | {name: value for name, value in optional.items() if value is not None}


def _conflict(
    spec: LLMSpec, setting: str, first: _Declaration, second: _Declaration
) -> ConfigError:
    """Return the error for two tests that declare different values of `setting` for one server."""
    tests = " and ".join(
        f"{declaration.test} has {setting}={declaration.settings[setting] or 'none'}"
        for declaration in (first, second)
    )
    if spec.url:
        return ConfigError(
            f"the server at {spec.url} runs one configuration, but {tests}. Declare in both what "
            "the server runs, give each configuration its own url, or select one with -m or -k"
        )
    return ConfigError(
        f"the same command starts {spec.server[0]} in one configuration, but {tests}. Pass the "
        "setting to the server with a placeholder such as {dtype}, {tp} or {model}, or give each "
        "configuration its own command"
    )
