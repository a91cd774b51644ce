"""Judges a user's cases on the embedded transformers engine, healthy or with a planted fault."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..core.capabilities import EMBEDDED_BACKEND, Capabilities, with_rounding
from ..core.errors import ConfigError, EngineError, StaleReference, Unavailable, Unsupported
from ..core.spec import LLMSpec
from ..core.statistics.drift import DriftDiagnosis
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

# A trial's status if the fault cannot exist in this engine or model, or this machine cannot run it.
ABSENT = "absent"
_CACHE_OPTION = "kv_cache_config"
_CACHE_KEYS = ("enable_block_reuse", "enable_partial_reuse", "tokens_per_block", "max_tokens")
# The fields of the user's spec that the embedded engine takes over.
_COPIED_FIELDS = (
    "revision", "device", "dtype", "max_batch_size", "max_beam_width", "lora", "no_weights",
    "layers", "trust_remote_code",
)  # fmt: skip
_EXPORT_FIELDS = ("checkpoint", "derived", "kv_cache_dtype")


@dataclass(frozen=True)
class FaultTrial:
    """The outcome of running one case on the embedded engine.

    Attributes:
        status: A verdict's status, an engine error's, or ABSENT.
        tokens: How many tokens the engine generated.
        seconds: The time taken, without loading.
        pattern: Where a drift verdict says that the fault shows, or None.
    """

    case: Case
    status: str
    summary: str
    tokens: int = 0
    seconds: float = 0.0
    pattern: str | None = None


def has_feature(spec: LLMSpec, feature: str) -> bool:
    """Return whether the configuration uses a feature that a fault needs, such as "tp"."""
    return {
        "tp": spec.tp > 1,
        "pp": spec.pp > 1,
        "lora": spec.lora is not None,
        "beams": spec.max_beam_width > 1,
        "reuse": Capabilities.of(spec).reuses_prefixes(),
    }[feature]


def embedded_spec(case: Case, fault: Fault | None) -> LLMSpec:
    """Return the spec of an embedded engine for the case's model, with the fault planted if any.

    It runs the unquantised model in the case's dtype, with only those of the case's parallelism and
    cache settings that the fault or the suite needs.
    """
    spec = case.spec
    needs = fault.needs if fault else ()
    options: dict[str, Any] = {}
    if "reuse" in needs or case.suite in ("reuse", "pressure"):
        cache: Mapping[str, Any] = spec.options.get(_CACHE_OPTION) or {}
        options[_CACHE_OPTION] = {key: cache[key] for key in _CACHE_KEYS if key in cache}
    if fault:
        options["fault"] = fault.name
    engine = LLMSpec(
        spec.model,
        backend=EMBEDDED_BACKEND,
        tp=spec.tp if "tp" in needs else 1,
        pp=spec.pp if "pp" in needs else 1,
        options=options,
        **{name: getattr(spec, name) for name in _COPIED_FIELDS},
    )
    return case.task.spec_for(engine) if case.task else engine


class FaultInjector:
    """Runs a user's cases on embedded engines, against the user's own references and baselines."""

    def __init__(self, checker: Checker) -> None:
        self.checker = checker
        self.session = checker.session

    def hunt(self, cases: Sequence[Case], fault: Fault) -> Iterator[FaultTrial]:
        """Yield a trial of the fault on each case that can have it, until one case catches it.

        The cases of the suite that is designed for the fault come first.
        """
        eligible = [
            case for case in cases if all(has_feature(case.spec, need) for need in fault.needs)
        ]
        for case in sorted(eligible, key=lambda case: case.suite != fault.suite):
            trial = self.trial(case, embedded_spec(case, fault))
            yield trial
            if trial.status == REGRESSION:
                return

    def trial(self, case: Case, engine: LLMSpec) -> FaultTrial:
        """Run the case's task on the given engine in place of its own, and return the outcome."""
        try:
            llm = self.llm(case, engine)
            task, inputs = self.inputs(case, llm)
            # This loads the engine, so that the clock leaves loading out.
            llm.info  # noqa: B018
            start_time = time.monotonic()
            verdict = examine(llm, task, inputs).verdict()
        except (Unavailable, Unsupported) as error:
            return FaultTrial(case, ABSENT, str(error))
        except EngineError as error:
            return FaultTrial(case, error.status, str(error))
        return FaultTrial(
            case,
            verdict.status,
            verdict.summary,
            tokens=llm.generated_tokens,
            seconds=time.monotonic() - start_time,
            pattern=DriftDiagnosis.from_data(verdict.data).pattern,
        )

    def llm(self, case: Case, engine: LLMSpec) -> SubstituteLLM:
        """Return a handle that runs `engine`, but shows tasks the case's own spec.

        Tasks then find the user's references. If those are of a dequantised export, the engine
        loads that export too, and if they are of weights rounded at load, it rounds the same way.
        """
        if case.spec.oracle == "engine":
            raise Unsupported("faults are planted in transformers, but this has `oracle: engine`")
        export_spec = replace(engine, **{name: getattr(case.spec, name) for name in _EXPORT_FIELDS})
        deployment = self.session.resolver.deployment(engine)
        is_quantised = export_spec != engine or case.spec.quantization
        if is_quantised and engine.world_size == 1 and case.task:
            with suppress(ConfigError):
                export = self.session.resolver.deployment(export_spec)
                users = with_rounding(replace(export, spec=self.session.resolved(case.spec)))
                export = replace(export, rounding=users.rounding)
                _, key = self.session.bind(replace(export, spec=case.spec), case.task)
                if key and key.is_dequantised:
                    deployment = export
        return SubstituteLLM(self.session.pool, replace(deployment, spec=case.spec), deployment)

    def inputs(self, case: Case, llm: SubstituteLLM) -> tuple[Task, JudgeInputs]:
        """Return the case's prepared task, and the reference and baseline to judge it against.

        The user's baseline is used if there is one, as their own engine is compared with it. Raises
        Unavailable if that is stale, or is missing where the precision requires one.
        """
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
