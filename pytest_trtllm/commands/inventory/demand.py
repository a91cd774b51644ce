"""What in a project may read its references, found without loading an engine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...core.deployment import Deployment
from ...core.errors import TrtllmError
from ...formats.checkpoints import with_checkpoint
from ...formats.model_config import read_shape, read_weights
from ...runner.baselines import baseline_names
from ...runner.cases import Case
from ...runner.session import Session
from ...store.references import file_name


@dataclass
class Wanted:
    """`files` are relative to a folder. Nothing is known of the models in `unknown`."""

    files: list[str] = field(default_factory=list)
    unknown: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stock:
    """`config` is in force, and `configs` are all that the project has."""

    root: Path
    folders: Sequence[Path]
    config: Path | None
    configs: Sequence[Path]
    own_tests: Sequence[Path]
    wanted: Wanted


def left_out(found: Iterable[Path], covered: Iterable[Path | str | None]) -> list[str]:
    known = {Path(path).resolve() for path in covered if path}
    return list(dict.fromkeys(str(path) for path in found if path.resolve() not in known))


def wanted_by(session: Session, cases: Sequence[Case]) -> Wanted:
    wanted = Wanted()
    for case in cases:
        if case.spec.no_weights:
            wanted.unknown[case.spec.name] = "its weights are only made for a run"
            continue
        try:
            wanted.files += _files(session, case)
        except TrtllmError as error:
            wanted.unknown[case.spec.name] = str(error).partition("\n")[0]
    return wanted


def _files(session: Session, case: Case) -> list[str]:
    """Not through the resolver, which would refuse a machine without the engine or its GPUs."""
    spec, folder = case.spec, session.resolver.model_dir(case.spec)
    if spec.backend == "auto":
        spec = replace(spec, backend=session.pool.backend(spec.backend))
    shape, place = read_shape(folder), str(folder)
    deployment = Deployment(
        spec=spec, shape=shape, model_dir=place, weights_dir=place, tokenizer_dir=place
    )
    weights = session.models.locate(spec.checkpoint) if spec.checkpoint else folder
    if weights.is_dir():
        spec, stated = with_checkpoint(spec, weights), read_weights(weights)
        found = {"weights_dir": str(weights), "weights": stated, "original": read_weights(folder)}
        deployment = replace(deployment, spec=spec, **found)  # type: ignore[arg-type]
    assert case.task
    keys = session.keys(deployment, case.task)
    precisions = [replace(deployment.declared_precision, tf32=tf32) for tf32 in (False, True)]
    names = [name for one in precisions for name in baseline_names(spec, spec.backend, one)]
    return [file_name(key, name) for key in keys for name in (None, *names)]
