"""Renders report.html: one file, with no script and nothing to fetch."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

import jinja2

from ..core.frozen import plain
from ..core.verdict import Result
from . import blind_spots, estimates, evidence, run_status
from .escapes import visible
from .results import RunResults
from .wording import truncate

_MAX_VALUE_LENGTH = 20_000
_MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class _Check:
    """One result with the texts that the page prints for it. `number` is its place on the page."""

    number: int
    result: Result
    tone: str
    model: str
    configuration: str
    task: str
    options: str
    versions: str


def render_template(name: str, **values: object) -> str:
    """Return the HTML of a template, with the stylesheet inlined and allowed by its checksum."""
    style = _TEMPLATES.get_template("page.css").render()
    checksum = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return _TEMPLATES.get_template(name).render(style=style, checksum=checksum, **values)


def page(run: RunResults) -> str:
    """Return the run's report as an HTML page, with the worst checks first."""
    results = run_status.worst_first(run.results)
    checks = [_describe_check(number, result) for number, result in enumerate(results)]
    status, unseen = run_status.overall_status(run), blind_spots.lines(run)
    return render_template("page.html", run=run, status=status, checks=checks, unseen=unseen)


def _describe_check(number: int, result: Result) -> _Check:
    """Return a result together with the names, options and versions that the page prints for it."""
    model, configuration, task = (
        truncate(name, _MAX_NAME_LENGTH) for name in run_status.row_names(result)
    )
    return _Check(
        number=number,
        result=result,
        tone=run_status.tone(result.status),
        model=model or "-",
        configuration=configuration or "-",
        task=task,
        options=_provenance_text(result, "options", ": "),
        versions=_provenance_text(result, "versions", " "),
    )


def _provenance_text(result: Result, section: str, separator: str) -> str:
    """Return one section of a result's provenance as comma-separated names and values, or ""."""
    values = result.provenance.get(section)
    if not isinstance(values, Mapping):
        return ""
    return ", ".join(f"{name}{separator}{plain(value)}" for name, value in values.items())


def _finalize(value: object) -> object:
    """Truncate a string that a template prints, and escape its control characters.

    Other values are returned as they are. That includes Markup, which is a subclass of `str`.
    """
    return visible(truncate(value, _MAX_VALUE_LENGTH)) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__),
    autoescape=True,
    finalize=_finalize,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"run_status": run_status, "evidence": evidence, "estimates": estimates}
_TEMPLATES.globals["signs"] = {"good": "✓", "bad": "✗", "neutral": "○"}
_TEMPLATES.filters["cut"] = truncate
_TEMPLATES.filters["json"] = lambda value: json.dumps(plain(value), indent=1, ensure_ascii=False)
