"""The stored references and baselines, as lines of text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ...core.deployment import Deployment
from ...core.errors import ConfigError, TrtllmError, Unavailable
from ...formats.checkpoints import with_checkpoint
from ...formats.model_config import read_shape, read_weights
from ...report.redaction import redacted
from ...report.wording import first_line, size_text, table
from ...runner.baselines import baseline_names
from ...runner.cases import Case
from ...runner.session import Session
from ...store.bundled import bundled
from ...store.references import Reference, Stored, file_name, files_in, read
from . import Stock, left_out

_HEADER = ("model", "task", "size", "date", "used", "recorded from, or baseline")


def listing(stock: Stock, session: Session, cases: Sequence[Case], with_bundled: bool) -> list[str]:
    wanted, unknown = set[str](), {}
    for case in cases:
        try:
            wanted |= _files(session, case)
        except TrtllmError as error:
            unknown[case.spec.name] = first_line(str(error))
    others = [*left_out(stock.configs, [stock.config]), *map(str, stock.own_tests)]

    def used(stored: Stored) -> str:
        if f"{stored.path.parent.name}/{stored.path.name}" in wanted:
            return "yes"
        return "?" if others or not stock.config or stored.key.model in unknown else "no"

    folders = [*stock.folders, bundled("references")] if with_bundled else stock.folders[:1]
    lines = [line for folder in dict.fromkeys(folders) for line in _folder(folder, used)]
    if others:
        lines.append(f"? These may use more: {', '.join(others)}")
    elif not stock.config:
        lines.append("? No config is in force, so runs with other flags may use more.")
    return [*lines, *(f"? {model}: {why}" for model, why in unknown.items())]


def _files(session: Session, case: Case) -> set[str]:
    """Not through the resolver, which would refuse a machine without the engine or its GPUs."""
    assert case.task
    if case.spec.no_weights:
        raise Unavailable("its weights are only made for a run")
    spec, model = session.resolved(case.spec), session.resolver.model_dir(case.spec)
    weights = session.models.locate(spec.checkpoint) if spec.checkpoint else model
    deployment = Deployment(
        spec=with_checkpoint(spec, weights),
        shape=read_shape(model),
        model_dir=str(model),
        weights_dir=str(weights),
        tokenizer_dir=str(model),
        original=read_weights(model),
        weights=read_weights(weights),
    )
    precisions = [replace(deployment.declared_precision, tf32=tf32) for tf32 in (False, True)]
    names = [None, *(n for one in precisions for n in baseline_names(spec, spec.backend, one))]
    return {file_name(key, name) for key in session.keys(deployment, case.task) for name in names}


def _folder(folder: Path, used: Callable[[Stored], str]) -> list[str]:
    found, damaged = list[Stored](), []
    for path in files_in(folder):
        try:
            found.append(read(path))
        except ConfigError as error:
            damaged.append(redacted(f"DAMAGED: {error}"))
    found.sort(key=lambda stored: (stored.key.stem, stored.baseline or ""))
    references = {stored.key.stem: stored.reference for stored in found if not stored.baseline}
    rows = [_row(stored, used(stored), references.get(stored.key.stem)) for stored in found]
    baselines = sum(bool(stored.baseline) for stored in found)
    size = size_text(sum(stored.path.stat().st_size for stored in found))
    total = f"references: {len(found) - baselines}, baselines: {baselines}; {size} in {folder}"
    return [*table(_HEADER, rows, "<<<<<<"), *damaged, total]


def _row(stored: Stored, used: str, reference: Reference | None) -> list[str]:
    made = stored.reference.provenance
    what = f"{made.get('oracle', 'transformers')} on {made.get('device', '?')}"
    if stored.baseline:
        what = f"baseline {stored.baseline}"
        if reference and stored.reference.facts.get("reference") not in reference.checksums:
            what += " (STALE)"
        what += f": {made['reason']}" if made.get("reason") else ""
    task = f"{stored.key.task}.{stored.key.stem[-8:]}"
    size = size_text(stored.path.stat().st_size)
    cells = (stored.key.model, task, size, made.get("date", "?"), used, what)
    return [redacted(" ".join(str(cell).split())) for cell in cells]
