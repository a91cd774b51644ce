"""Refusing to compare an engine with itself, which would pass and test nothing."""

from __future__ import annotations

from dataclasses import replace

from ...core.errors import ConfigError
from ...core.spec import LLMSpec


def is_one_engine(first: LLMSpec, second: LLMSpec) -> bool:
    """Return whether two specs reach the same running server, or would load the same engine."""
    if first.url and second.url:
        # A gateway has several engines behind one URL, each under its own model name.
        served = {spec.options.get("served_model") for spec in (first, second)} - {None}
        return first.address == second.address and len(served) < 2
    return _engine_fields(first) == _engine_fields(second)


def _engine_fields(spec: LLMSpec) -> LLMSpec:
    """Return the spec without the fields that say how to test its engine, and not what it is."""
    return replace(
        spec,
        derived=False,
        min_gpu_memory=None,
        min_sm=None,
        oracle="transformers",
        baseline=None,
        server_id=None,
    )


def require_two_engines(first: LLMSpec, second: LLMSpec, *, names: tuple[str, str]) -> None:
    """Raise ConfigError if the specs, which the user calls `names`, describe one engine."""
    if is_one_engine(first, second):
        raise ConfigError(
            f"{names[0]} and {names[1]} are the same engine, so comparing them would test nothing; "
            "give one of them its own url, launcher, backend or options"
        )
