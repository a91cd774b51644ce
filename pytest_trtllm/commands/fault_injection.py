"""Judging a user's cases on the embedded engine, healthy or with a planted fault."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..core.capabilities import EMBEDDED_BACKEND, Capabilities
from ..core.errors import ConfigError, EngineError, StaleReference, Unavailable, Unsupported
from ..core.spec import LLMSpec
from ..core.verdict import REGRESSION
from ..pool.handles import SubstituteLLM
from ..runner.baselines import baseline_names
from ..runner.cases import Case
from ..runner.checker import Checker
from ..runner.flow import examine
from ..tasks.logged_prompts import with_prompts
from ..tasks.precision import uncovered_precision
from ..tasks.task import JudgeInputs, Task
from .faults import Fault

# The fault cannot exist in this engine or model, or this machine cannot run it.
ABSENT = "absent"
_CACHE = "kv_cache_config"
_CACHE_KEYS = ("enable_block_reuse", "enable_partial_reuse", "tokens_per_block", "max_tokens")
_KEPT = (
    "revision", "device", "dtype", "max_batch_size", "max_beam_width", "lora", "no_weights",
    "layers", "trust_remote_code",
)  # fmt: skip

_OF_AN_EXPORT = ("checkpoint", "kv_cache_dtype")


@dataclass(frozen=True)
class Trial:
    """`status` is a verdict's, an error's or ABSENT. The cost leaves out loading."""

    case: Case
    status: str
    summary: str
    tokens: int = 0
    seconds: float = 0.0
    pattern: str | None = None


def has(spec: LLMSpec, feature: str) -> bool:
    """Whether the configuration has one of a Fault's `needs`."""
    return {
        "tp": spec.tp > 1,
        "pp": spec.pp > 1,
        "lora": spec.lora is not None,
        "beams": spec.max_beam_width > 1,
        "reuse": Capabilities.of(spec).reuses_prefixes(),
    }[feature]


def embedded(case: Case, fault: Fault | None) -> LLMSpec:
    """The plain model in the case's dtype, with those of its features that the trial needs."""
    spec, needs = case.spec, fault.needs if fault else ()
    options: dict[str, Any] = {}
    cache: Mapping[str, Any] = spec.options.get(_CACHE) or {}
    if "reuse" in needs or case.suite in ("reuse", "pressure"):
        options[_CACHE] = {key: cache[key] for key in _CACHE_KEYS if key in cache}
    plain = LLMSpec(
        spec.model,
        backend=EMBEDDED_BACKEND,
        tp=spec.tp if "tp" in needs else 1,
        pp=spec.pp if "pp" in needs else 1,
        options=options | ({"fault": fault.name} if fault else {}),
        **{name: getattr(spec, name) for name in _KEPT},
    )
    return case.task.spec_for(plain) if case.task else plain


class Planter:
    def __init__(self, checker: Checker) -> None:
        self.checker = checker
        self.session = checker.session

    def hunt(self, cases: Sequence[Case], fault: Fault) -> Iterator[Trial]:
        """The trials of one fault, the likeliest first, up to the one that catches it."""
        able = [case for case in cases if all(has(case.spec, need) for need in fault.needs)]
        for case in sorted(able, key=lambda case: case.suite != fault.suite):
            trial = self.trial(case, embedded(case, fault))
            yield trial
            if trial.status == REGRESSION:
                return

    def trial(self, case: Case, engine: LLMSpec) -> Trial:
        try:
            llm = self.llm(case, engine)
            task, inputs = self.inputs(case, llm)
            # Loads it, so that the clock leaves that out.
            llm.info  # noqa: B018
            started = time.monotonic()
            verdict = examine(llm, task, inputs).verdict()
        except (Unavailable, Unsupported) as error:
            return Trial(case, ABSENT, str(error))
        except EngineError as error:
            return Trial(case, error.status, str(error))
        cost = llm.generated_tokens, time.monotonic() - started
        return Trial(case, verdict.status, verdict.summary, *cost, verdict.data.get("pattern"))

    def llm(self, case: Case, engine: LLMSpec) -> SubstituteLLM:
        """Tasks are fitted to the user's own spec, so that they find the user's references."""
        if case.spec.oracle == "engine":
            raise Unsupported("faults are planted in transformers, but this has `oracle: engine`")
        own = replace(engine, **{name: getattr(case.spec, name) for name in _OF_AN_EXPORT})
        found = self.session.resolver.deployment(engine)
        if own != engine and engine.world_size == 1 and case.task:
            with suppress(ConfigError):
                export = self.session.resolver.deployment(own)
                key = self.session.bind(replace(export, spec=case.spec), case.task)[1]
                found = export if key and key.is_dequantised else found
        return SubstituteLLM(self.session.pool, replace(found, spec=case.spec), found)

    def inputs(self, case: Case, llm: SubstituteLLM) -> tuple[Task, JudgeInputs]:
        """With the user's baseline, if any, as that is the floor that their engine is held to."""
        assert case.task
        task, key = self.session.bind(llm.deployment, case.task)
        reference = self.checker.reference(llm, task, key)
        precision = llm.deployment.declared_precision
        names = baseline_names(case.spec, self.session.resolved(case.spec).backend, precision)
        try:
            baseline = self.checker.baseline(key, reference, names) if key else None
        except StaleReference as error:
            raise Unavailable(str(error)) from None
        if key and not baseline and uncovered_precision(reference, precision).quantized:
            raise Unavailable(f"{precision} cannot be judged until you accept a baseline")
        if key:
            reference = with_prompts(reference, key, task, llm)
        return task, JudgeInputs(reference, baseline, self.checker.alpha)
