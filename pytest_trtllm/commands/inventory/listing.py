"""Lists the stored references and baselines, and whether the project uses each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ...core.capabilities import with_rounding
from ...core.deployment import Deployment
from ...core.errors import ConfigError, TrtllmError, Unavailable
from ...formats.checkpoints import with_checkpoint
from ...formats.model_config import read_shape, read_weights
from ...formats.model_kinds import read_pooling
from ...report.redaction import redacted
from ...report.wording import first_line, size_text, table
from ...runner.baselines import baseline_names
from ...runner.cases import Case
from ...runner.session import Session
from ...store.bundled import bundled
from ...store.references import Reference, ReferenceFile, file_name, files_in, read
from . import ProjectFiles, paths_not_in

_HEADER = ("model", "task", "size", "date", "used", "recorded from, or baseline")


def list_references(
    stock: ProjectFiles, session: Session, cases: Sequence[Case], with_bundled: bool
) -> list[str]:
    """Return the lines of a table of the stored files, which says whether the cases use each.

    The answer is "?" where tests or configs other than these cases might use the file.
    """
    used_names: set[str] = set()
    errors_by_model = {}
    for case in cases:
        try:
            used_names |= _file_names_of(session, case)
        except TrtllmError as error:
            errors_by_model[case.spec.name] = first_line(str(error))
    other_users = [*paths_not_in(stock.configs, [stock.config]), *map(str, stock.own_tests)]

    def usage(stored: ReferenceFile) -> str:
        """Return "yes" if a case uses the file, "no" if nothing does, and "?" if it is unknown."""
        if f"{stored.path.parent.name}/{stored.path.name}" in used_names:
            return "yes"
        if other_users or not stock.config or stored.key.model in errors_by_model:
            return "?"
        return "no"

    folders = [*stock.folders, bundled("references")] if with_bundled else stock.folders[:1]
    lines = [line for folder in dict.fromkeys(folders) for line in _list_folder(folder, usage)]
    if other_users:
        unread = ", ".join(other_users)
        lines.append(f"? A file with this mark may be needed by {unread}, which you did not name.")
    elif not stock.config:
        lines.append("? No config was named, so a run with other flags may use such a file.")
    return [*lines, *(f"? {model}: {error}" for model, error in errors_by_model.items())]


def _file_names_of(session: Session, case: Case) -> set[str]:
    """Return the relative name of every reference and baseline file that the case might read.

    The deployment is built here, as the resolver would refuse a machine without the engine or its
    GPUs.
    """
    assert case.task
    if case.spec.no_weights:
        raise Unavailable("its weights are only made for a run")
    spec = session.resolved(case.spec)
    model_dir = session.resolver.model_dir(case.spec)
    weights_dir = session.models.locate(spec.checkpoint) if spec.checkpoint else model_dir
    deployment = Deployment(
        spec=with_checkpoint(spec, weights_dir),
        shape=read_shape(model_dir),
        model_dir=str(model_dir),
        weights_dir=str(weights_dir),
        tokenizer_dir=str(model_dir),
        original=read_weights(model_dir),
        weights=read_weights(weights_dir),
        pooling=read_pooling(spec.model, model_dir),
    )
    # None stands for the reference itself.
    baselines: list[str | None] = [None]
    for tf32 in (False, True):
        precision = replace(deployment.declared_precision, tf32=tf32)
        baselines += baseline_names(spec, spec.backend, precision)
    keys = session.keys(with_rounding(deployment), case.task)
    return {file_name(key, baseline) for key in keys for baseline in baselines}


def _list_folder(folder: Path, usage: Callable[[ReferenceFile], str]) -> list[str]:
    """Return the lines for one folder: a table of its files, the damaged ones, and the totals."""
    files: list[ReferenceFile] = []
    damaged = []
    for path in files_in(folder):
        try:
            files.append(read(path))
        except ConfigError as error:
            damaged.append(redacted(f"DAMAGED: {error}"))
    files.sort(key=lambda stored: (stored.key.stem, stored.baseline or ""))
    references = {stored.key.stem: stored.reference for stored in files if not stored.baseline}
    rows = [_table_row(stored, usage(stored), references.get(stored.key.stem)) for stored in files]
    baseline_count = sum(bool(stored.baseline) for stored in files)
    size = size_text(sum(stored.path.stat().st_size for stored in files))
    totals = (
        f"references: {len(files) - baseline_count}, baselines: {baseline_count}; "
        f"{size} in {folder}"
    )
    return [*table(_HEADER, rows, "<<<<<<"), *damaged, totals]


def _table_row(stored: ReferenceFile, usage: str, reference: Reference | None) -> list[str]:
    """Return the cells for one stored file.

    A baseline is marked as stale if it was not accepted against the `reference` in its folder.
    """
    provenance = stored.reference.provenance
    if stored.baseline:
        origin = f"baseline {stored.baseline}"
        if reference and stored.reference.facts.get("reference") not in reference.checksums:
            origin += " (STALE)"
        if provenance.get("reason"):
            origin += f": {provenance['reason']}"
    else:
        origin = f"{provenance.get('oracle', 'transformers')} on {provenance.get('device', '?')}"
    task = f"{stored.key.task}.{stored.key.stem[-8:]}"
    size = size_text(stored.path.stat().st_size)
    cells = (stored.key.model, task, size, provenance.get("date", "?"), usage, origin)
    return [redacted(" ".join(str(cell).split())) for cell in cells]
