"""The stored references and baselines, as lines of text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ...core.errors import ConfigError
from ...report.redaction import redacted
from ...report.sizes import size_text
from ...report.terminal import table
from ...store.bundled import bundled
from ...store.references import Stored, files_in, read
from .demand import Stock, Wanted, left_out

_HEADER = ("model", "task", "size", "date", "used", "oracle, or baseline")


def listing(stock: Stock, with_bundled: bool) -> Iterator[str]:
    others = [*left_out(stock.configs, [stock.config]), *map(str, stock.own_tests)]
    folders = [*stock.folders, bundled("references")] if with_bundled else stock.folders[:1]
    for folder in dict.fromkeys(folders):
        yield from _folder(folder, stock.wanted, bool(stock.config) and not others)
    if others:
        yield f"? These may use more: {', '.join(others)}"
    elif not stock.config:
        yield "? No config is in force, so runs with other flags may use more."
    yield from (f"? {model}: {why}" for model, why in stock.wanted.unknown.items())


def _folder(folder: Path, wanted: Wanted, certain: bool) -> list[str]:
    """`certain` says that nothing but the configured suites reads this folder."""
    found, damaged = list[Stored](), []
    for path in files_in(folder):
        try:
            found.append(read(path))
        except ConfigError as error:
            damaged.append(redacted(f"DAMAGED: {error}"))
    found.sort(key=lambda stored: (stored.key.stem, stored.baseline or ""))
    checksums = {s.key.stem: s.reference.checksum for s in found if not s.baseline}
    rows = []
    for stored in found:
        used = "yes" if stored.path.relative_to(folder).as_posix() in wanted.files else "no"
        if used == "no" and (not certain or stored.key.model in wanted.unknown):
            used = "?"
        rows.append(_row(stored, used, checksums.get(stored.key.stem)))
    baselines = sum(bool(stored.baseline) for stored in found)
    size = size_text(sum(stored.path.stat().st_size for stored in found))
    total = f"references: {len(found) - baselines}, baselines: {baselines}; {size} in {folder}"
    return [*table([_HEADER, *rows] if rows else [], "<<<<<<"), *damaged, total]


def _row(stored: Stored, used: str, checksum: str | None) -> list[str]:
    made = stored.reference.provenance
    what = f"{made.get('oracle', 'transformers')} on {made.get('device', '?')}"
    if stored.baseline:
        what = f"baseline {stored.baseline}"
        if checksum and stored.reference.facts.get("reference") != checksum:
            what += " (STALE)"
        what += f": {made['reason']}" if made.get("reason") else ""
    task = f"{stored.key.task}.{stored.key.stem[-8:]}"
    size = size_text(stored.path.stat().st_size)
    cells = (stored.key.model, task, size, made.get("date", "?"), used, what)
    return [redacted(" ".join(str(cell).split())) for cell in cells]
