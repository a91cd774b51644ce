"""Finding the other engine of each `parity` test: a row of the config, or a server at a URL."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..core import validation as check
from ..core.capabilities import SERVER_BACKEND
from ..core.errors import ConfigError
from ..core.spec import LLMSpec
from ..formats.config import ConfigRow, SuiteEntry
from ..formats.text import prefix_errors

if TYPE_CHECKING:
    from .cases import Case, Planner

SUITE = "parity"
# What a server that is given only by its URL is taken to have in common with the row.
_SHARED_WITH_URL = (
    "revision", "checkpoint", "derived", "dtype", "quantization", "kv_cache_dtype",
    "trust_remote_code",
)  # fmt: skip


def with_default_against(rows: Sequence[ConfigRow], url: str) -> list[ConfigRow]:
    """Return the rows with `url` as the `against` of each `parity` suite that has none."""
    if not _is_url(url):
        raise ConfigError(f"--trtllm-against is {url!r}; give a URL such as http://localhost:8000")

    def filled(name: str, settings: Any) -> SuiteEntry:
        """Return one suite of a row, with the URL in its settings if it needs that."""
        return SuiteEntry(name, {"against": url, **settings} if name == SUITE else settings)

    return [
        replace(row, suites=[filled(*suite) for suite in row.suites]) if _against(row) else row
        for row in rows
    ]


def rows_with_tests(rows: Sequence[ConfigRow], planner: Planner) -> list[ConfigRow]:
    """Return the rows without what only makes them the other side of a comparison.

    A row that others are compared with may inherit their `parity` suite from its model, and is not
    compared with itself. If it names no suites it gets none, as `drift` would need a reference.
    """
    if not any(map(_against, rows)):
        return list(rows)
    models = [planner.case(row).spec.name for row in rows]
    kept = []
    for row, model in zip(rows, models, strict=True):
        comparing = [
            other
            for other, other_model in zip(rows, models, strict=True)
            if other is not row and other_model == model and row.name in _against(other)
        ]
        if row.name is None or not comparing:
            kept.append(row)
        elif row.suites is not ConfigRow.suites:
            suites = [
                (name, settings)
                for name, settings in row.suites
                if name != SUITE or settings.get("against") != row.name
            ]
            if suites:
                kept.append(replace(row, suites=suites))
        elif row.prompts and all(other.prompts != row.prompts for other in comparing):
            kept.append(row)
    return kept


def paired(case: Case, row: ConfigRow, rows: Sequence[ConfigRow], planner: Planner) -> Case:
    """Return a test of `row` with its task's other engine filled in, if it is a `parity` test."""
    if case.suite != SUITE:
        return case
    # Late, like every task, so that a run without this suite does not import it.
    from ..tasks.parity.identity import require_two_engines
    from ..tasks.parity.task import Parity

    task = case.task
    assert isinstance(task, Parity)
    with prefix_errors(row.place):
        if task.against is None:
            raise ConfigError(
                "parity needs another engine; write `parity: {against: NAME}` with the name of "
                "another row, or pass --trtllm-against URL"
            )
        if _is_url(task.against):
            shared = {name: getattr(case.spec, name) for name in _SHARED_WITH_URL}
            other = LLMSpec(case.spec.model, backend=SERVER_BACKEND, url=task.against, **shared)
        else:
            other = _named_engine(task.against, case.spec, rows, planner)
        names = case.row_name or case.spec.url or case.spec.label, task.against
        task = task.between(*names, other)
        require_two_engines(case.spec, task.spec_for(other), names=names)
    return replace(case, task=task)


def _named_engine(name: str, spec: LLMSpec, rows: Sequence[ConfigRow], planner: Planner) -> LLMSpec:
    """Return the spec of the row called `name` among those of the same model as `spec`."""
    named = [row for row in rows if row.name and planner.case(row).spec.name == spec.name]
    if not named:
        raise ConfigError(
            f"against is {name!r}, but no row of {spec.name} has a name; add `name: {name}` to the "
            "other row, or give a server's URL with its http://"
        )
    check.one_of(f"row of {spec.name}", name, {str(row.name) for row in named})
    row, *repeated = (row for row in named if row.name == name)
    if repeated:
        raise ConfigError(f"against is {name!r}, and several rows have that name; rename one")
    return planner.on_own_backend(row).spec


def _against(row: ConfigRow) -> list[Any]:
    """Return the `against` of each of a row's `parity` suites, which is None where it is unset."""
    return [settings.get("against") for name, settings in row.suites if name == SUITE]


def _is_url(against: str) -> bool:
    """Return whether `against` is a server's URL, and not the name of a row."""
    return "://" in against
