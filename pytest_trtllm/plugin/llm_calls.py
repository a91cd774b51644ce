"""The engine configuration for a test's call of `LLM`, from its arguments, markers and flags."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pytest

from ..core.errors import ConfigError
from ..core.spec import LLMSpec
from ..formats.llm_options import for_engine_flow, merged_options
from ..llmapi.arguments import LlmArguments
from ..runner.cases import Case
from . import marks, options
from .collection import case_of, takes_flags, with_flags
from .state import PLANNED, State

_MEMORY_SHARE = "free_gpu_memory_fraction"


def case_of_call(item: pytest.Item, arguments: LlmArguments) -> Case:
    """Return what a test's call of `LLM` runs.

    The arguments are laid over the test's markers, unless those name another model, and over the
    flags if the model is that of --trtllm-model. It is a ConfigError if an argument contradicts the
    command line, or if the test would leave out a --trtllm-model that it was taken to use.
    """
    state, marked = State.of(item.config), marks.marker_keys(item)
    model = arguments.model
    if _is_planned_model(item, model):
        model = item.stash[PLANNED].marked["model"]
    elif "model" in marked:
        marked = {key: value for key, value in marked.items() if key == "backends"}
    elif options.on_command_line(item.config, "model"):
        raise ConfigError(
            f"the test loads {model}, but --trtllm-model is {state.option('model')}; leave the "
            f"test out with -k, or mark it with @pytest.mark.llm({model!r}) to run it as it is"
        )
    fields: dict[str, Any] = {**marked, **arguments.fields, "model": model}
    case = case_of(state, fields)
    if takes_flags(state, model):
        flagged = with_flags(state, item.nodeid, fields, source="the call of LLM")
        if flagged.conflict:
            raise ConfigError(flagged.conflict)
        case = flagged.case or case
    return replace(case, spec=_with_options(case.spec, arguments))


def _is_planned_model(item: pytest.Item, model: str) -> bool:
    """Return whether `model` is the one that the test's marker or the flags name, or its folder."""
    state, case = State.of(item.config), item.stash[PLANNED].case
    if case is None or case.suite:
        return False
    if case_of(state, {"model": model}).spec.model == case.spec.model:
        return True
    folder = state.session.models.local(model)
    if folder is None:
        return False
    return state.session.resolver.model_dir(case.spec).resolve() == folder.resolve()


def _with_options(spec: LLMSpec, arguments: LlmArguments) -> LLMSpec:
    """Return the spec with the call's options added to its own."""
    added = dict(arguments.options)
    if spec.url and _MEMORY_SHARE in added.get("kv_cache_config", ()):
        # This bounds the GPU memory that the test takes, and on a running server it takes none.
        cache = dict(added["kv_cache_config"])
        del cache[_MEMORY_SHARE]
        added["kv_cache_config"] = cache
    combined = merged_options({"the marker or flags": spec.options, "the call of LLM": added})
    return replace(spec, options=for_engine_flow(combined) if spec.flow == "engine" else combined)
