"""report.html: one file, with no script and nothing to fetch."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping

import jinja2

from ..core.verdict import Result
from . import evidence, run_status
from .escapes import visible
from .results import Run, plain
from .wording import cut

_MOST_CHARACTERS = 20_000


def rendered(name: str, **values: object) -> str:
    style = _TEMPLATES.get_template("page.css").render()
    checksum = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return _TEMPLATES.get_template(name).render(style=style, checksum=checksum, **values)


def page(run: Run) -> str:
    checks = [_check(*numbered) for numbered in enumerate(run_status.worst_first(run.results))]
    return rendered("page.html", run=run, checks=checks)


def _check(number: int, result: Result) -> dict[str, object]:
    model, configuration, task = (cut(name, 200) for name in run_status.names(result))
    return {
        "number": number,
        "result": result,
        "tone": run_status.tone(result.status),
        "model": model or "-",
        "configuration": configuration or "-",
        "task": task,
        "options": _listed(result, "options", ": "),
        "versions": _listed(result, "versions", " "),
    }


def _listed(result: Result, section: str, between: str) -> str:
    values = result.provenance.get(section)
    named = values.items() if isinstance(values, Mapping) else ()
    return ", ".join(f"{name}{between}{plain(value)}" for name, value in named)


def _shown(value: object) -> object:
    """Each value that a template writes, before it is escaped. Markup is no plain `str`."""
    return visible(cut(value, _MOST_CHARACTERS)) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"run_status": run_status, "evidence": evidence}
_TEMPLATES.globals["signs"] = {"good": "✓", "bad": "✗", "neutral": "○"}
_TEMPLATES.filters["cut"] = cut
_TEMPLATES.filters["json"] = lambda value: json.dumps(plain(value), indent=1, ensure_ascii=False)
