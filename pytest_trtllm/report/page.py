"""report.html: one file, with no script and nothing to fetch."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..core.verdict import Result
from . import evidence, run_status
from .markup import Content, Markup, tag
from .results import HARMLESS, Run, plain

# Beyond these, the page would be slow to open or to read. The worst checks come first.
_MOST_COLUMNS = 12
_WITH_TEXTS = 150
_WITH_DRAWINGS = 1500
_MOST_LISTED = 8
_MOST_CHARACTERS = 20_000
_SIGNS = {"good": "✓", "bad": "✗", "neutral": "○"}

Numbered = Sequence[tuple[int, Result]]


def page(run: Run) -> str:
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    checksum = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; style-src 'sha256-{checksum}'; base-uri 'none'; form-action 'none'"
    )
    stands = run_status.standing(run)
    headline = stands.headline
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"Accuracy: {headline}"),
        tag("style", Markup(style)),
    )
    banner = (tag("small", "Accuracy"), tag("h1", headline), tag("p", stands.explanation))
    body = tag(
        "body",
        tag("header", banner, class_=f"{stands.tone}{' unfinished' * (not run.complete)}"),
        _facts(run),
        [tag("aside", _cut(text)) for text in run_status.notices(run)],
        _notes(run.notes),
        _results(list(enumerate(run_status.worst_first(run.results)))),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en').html}\n"


def _terms(terms: Mapping[str, str]) -> Markup:
    pairs = ((name, text) for name, text in terms.items() if text)
    return tag("dl", (tag("div", tag("dt", name), tag("dd", _cut(text))) for name, text in pairs))


def _cut(text: str, most: int = _MOST_CHARACTERS) -> str:
    return text[:most] + "..." * (len(text) > most)


def _facts(run: Run) -> Markup:
    counts = ", ".join(f"{count:,} {status}" for status, count in sorted(run.counts.items()))
    tokens = sum(result.tokens for result in run.results)
    return _terms(
        {
            "Engines": "; ".join(run_status.engines(run)) or "none was judged",
            "Results": counts or "none",
            "Cost": f"{tokens:,} tokens, {len(run.loads):,} model loads",
            "Started": run.started,
            "Judged again with": run_status.limits_text(run),
        }
    )


def _notes(notes: Sequence[str]) -> Content:
    items = [tag("li", _cut(note)) for note in notes]
    first, rest = items[:_MOST_LISTED], items[_MOST_LISTED:]
    more = rest and tag("details", tag("summary", f"{len(rest):,} more notes"), tag("ul", rest))
    return first and tag("aside", tag("ul", first), more)


def _results(numbered: Numbered) -> Iterator[Markup]:
    if not numbered:
        return
    failed = [(number, result) for number, result in numbered if result.status not in HARMLESS]
    if failed and len(numbered) > _MOST_LISTED:
        links = [tag("li", _chip(*pair), _where(pair[1])) for pair in failed[:_MOST_LISTED]]
        more = len(failed) - len(links)
        yield tag("h2", "What went wrong")
        yield tag("ul", links, tag("li", f"and {more:,} more") if more else None, class_="wrong")
    switch = tag("label", tag("input", type="checkbox", id="only"), "Only what went wrong")
    yield tag("h2", "Models and configurations", switch if failed else None)
    yield tag("div", _grid(numbered), class_="scroll")
    yield tag("h2", "Checks")
    opened = min(len(failed), 3) or len(numbered) == 1
    yield tag("div", (_check(n, result, n < opened) for n, result in numbered), id="checks")


def _model(result: Result) -> str:
    return _cut(result.model or result.test, 200) or "-"


def _where(result: Result) -> Markup:
    return tag("span", tag("b", _model(result)), " ", _cut(result.configuration, 200))


def _chip(number: int, result: Result) -> Markup:
    tone = run_status.tone(result.status)
    measured = result.measured is not None and result.judged
    word = run_status.figure(result, result.measured) if measured else result.status
    text = f"{_SIGNS[tone]} {_cut(result.task or 'test', 60)} "
    about = f"{result.status} {run_status.engine(result)}".strip()
    return tag(
        "a",
        text,
        tag("b", word),
        run_status.caveat(result),
        href=f"#c{number}",
        class_=f"chip {tone}",
        title=about,
    )


def _grid(numbered: Numbered) -> Markup:
    """With many configurations most cells would be empty, so each model then lists its own."""
    rows: dict[str, dict[str, list[Markup]]] = {}
    failing = set()
    options: dict[str, set[str]] = {}
    for number, result in sorted(numbered, key=lambda pair: (_model(pair[1]), pair[1].task)):
        cells = rows.setdefault(_model(result), {})
        cells.setdefault(_cut(result.configuration, 200) or "-", []).append(_chip(number, result))
        if result.gate:
            options.setdefault(result.configuration, set()).add(_options(result))
        if result.status not in HARMLESS:
            failing.add(_model(result))
    columns = sorted({name for cells in rows.values() for name in cells})
    tabular = len(columns) <= _MOST_COLUMNS

    def label(name: str) -> Content:
        text, *others = options.get(name, [""])
        return name, tag("small", _cut(text, 80)) if text and not others else None

    def row(model: str, cells: Mapping[str, list[Markup]]) -> Markup:
        tiles = (tag("div", tag("p", label(name)), cells[name]) for name in sorted(cells))
        content: Content = (
            (tag("td", cells.get(name)) for name in columns)
            if tabular
            else tag("td", tiles, class_="tiles")
        )
        kind = None if model in failing else "well"
        return tag("tr", tag("th", model, scope="row"), content, class_=kind)

    headings = ("Model", *(columns if tabular else ["Configurations"]))
    head = tag("thead", tag("tr", (tag("th", label(name), scope="col") for name in headings)))
    return tag("table", head, tag("tbody", (row(*pair) for pair in rows.items())), id="grid")


def _check(number: int, result: Result, opened: bool) -> Markup:
    tone = run_status.tone(result.status)
    figures = [run_status.figure(result, value) for value in (result.measured, result.limit)]
    line = tag(
        "summary",
        tag("span", f"{_SIGNS[tone]} {run_status.status_word(result.status)}", class_="status"),
        _where(result),
        tag("span", run_status.caveat(result)),
        tag("span", _cut(result.task, 200), class_="task"),
        tag("span", "{}, limit {}".format(*figures), class_="figures")
        if result.measured is not None
        else None,
    )
    first, _, rest = result.summary.partition("\n")
    details = "\n".join(filter(None, (rest, *result.details)))
    if number < _WITH_TEXTS:
        closer: Content = (evidence.texts(result.data), _settings(result))
    else:
        note = f"Only the {_WITH_TEXTS} worst checks show their texts; results.json has them all."
        closer = tag("p", note, class_="aside") if result.data else None
    # A link to what is inside a closed <details> opens it.
    inside = tag(
        "div",
        tag("p", _cut(first), class_="verdict"),
        details and tag("pre", _cut(details)),
        evidence.drawings(result.data) if number < _WITH_DRAWINGS else None,
        closer,
        _origin(result),
        id=f"c{number}",
    )
    return tag("details", line, inside, class_=f"check {tone}", open="" if opened else None)


def _origin(result: Result) -> Markup:
    versions = result.provenance.get("versions")
    named = versions.items() if isinstance(versions, Mapping) else ()
    return _terms(
        {
            "Test": result.case or result.test,
            "Engine": run_status.engine(result),
            "Weaker evidence": run_status.weaker_evidence(result),
            "Precision": str(result.provenance.get("precision", "")),
            "Options": _options(result),
            "Cost": result.gate and f"{result.tokens:,} tokens, {result.seconds:.1f} s",
            "Versions": ", ".join(f"{name} {version}" for name, version in named),
        }
    )


def _options(result: Result) -> str:
    """A configuration's name has only a digest of them."""
    options = result.provenance.get("options")
    named = options.items() if isinstance(options, Mapping) else ()
    return ", ".join(f"{name}: {plain(value)}" for name, value in named)


def _settings(result: Result) -> Content:
    if not (settings := result.provenance.get("settings")):
        return None
    text = json.dumps(plain(settings), indent=1, ensure_ascii=False)
    return tag("details", tag("summary", "The engine's settings"), tag("pre", _cut(text)))
