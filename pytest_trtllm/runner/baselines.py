"""Naming and finding baselines, and choosing which of the tests that share one may set it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..core.deployment import Deployment
from ..core.errors import Inconclusive, StaleReference
from ..core.precision import Precision
from ..core.spec import LLMSpec
from ..formats.checkpoints import with_checkpoint
from ..pool.handles import PooledLLM
from ..store.references import Key, Reference, References
from .cases import Case, server_id
from .session import Session


def baseline_names(spec: LLMSpec, backend: str, precision: Precision) -> list[str]:
    """Return the names under which a configuration's baseline may be stored, most specific first.

    A server has a name of its own, and then the one that it shares until it has its own baseline.
    """
    shared = f"{backend}-{spec.weights_name}-{precision}"
    server = server_id(spec.url, spec.server)
    return [f"{shared}-{server}", shared] if server else [shared]


def engine_baseline_names(llm: PooledLLM) -> list[str]:
    """Return the names under which an engine's baseline may be stored, most specific first.

    A name has the backend, the checkpoint and the precision. A server first tries one with its id.
    """
    return baseline_names(llm.spec, llm.info.backend, llm.info.precision)


def baseline_name(references: References, key: Key, names: Sequence[str]) -> str:
    """Return a server's own baseline name if a baseline is stored under it, else the shared name.

    `names` are those from `baseline_names`.
    """
    if len(names) > 1 and references.find(key, names[0]):
        return names[0]
    return names[-1]


def find_baseline(
    references: References, key: Key, reference: Reference, names: Sequence[str]
) -> Reference | None:
    """Return the reference's baseline under the first of `names` that has one, or None.

    Raise StaleReference if it was accepted against another recording of the reference.
    """
    name = baseline_name(references, key, names)
    baseline = references.find(key, name)
    if baseline and baseline.facts.get("reference") not in reference.checksums:
        raise StaleReference(
            f"the baseline {name} of {key.stem} was accepted against another recording of "
            "its reference; run a version that you trust with --trtllm-accept"
        )
    return baseline


@dataclass
class Layouts:
    """Ensures that of the parallel layouts that share a baseline, the one on fewest GPUs sets it.

    Otherwise a fault of sharding would become part of the baseline. `selected` are this run's
    tests that have yet to make a check in this process, and `deselected` those that it leaves out.
    """

    selected: list[Case] = field(default_factory=list)
    deselected: list[Case] = field(default_factory=list)
    # The layout that was last allowed to set each baseline, by its reference's stem and its name.
    _admitted: dict[tuple[str, str], LLMSpec] = field(default_factory=dict)

    def checked(self, case: Case | None) -> None:
        """Note that a test has made its checks, so that wider layouts no longer wait for it."""
        if case in self.selected:
            self.selected.remove(case)

    def admit(
        self, session: Session, deployment: Deployment, key: Key, name: str, *, accepted: bool
    ) -> None:
        """Raise Inconclusive if the baseline `name` would be, or was, set by too wide a layout.

        Call it before each check while accepting. `accepted` says that this run has set it already.
        """
        spec = deployment.spec
        earlier = self._admitted.get((key.stem, name), spec)
        if accepted:
            if spec.world_size < earlier.world_size:
                raise Inconclusive(
                    f"{earlier.label} has set the baseline {name}, though {spec.label} has fewer "
                    "GPUs; check that one first, and accept again"
                )
            return

        def narrower(cases: list[Case]) -> list[LLMSpec]:
            """Return the specs of the `cases` that share this baseline and use fewer GPUs."""
            return [case.spec for case in cases if _outranks(session, case, deployment, key)]

        pending = [earlier] if earlier.world_size < spec.world_size else narrower(self.selected)
        if pending:
            raise Inconclusive(
                f"Not accepted: {pending[0].label} has fewer GPUs, so it sets the baseline {name}, "
                "and it has not done so here. Accept both in one run; or, to trust this layout "
                "instead, select it with -m or -k and say why with --trtllm-accept-reason"
            )
        left_out = [] if session.settings.accept_reason else narrower(self.deselected)
        if left_out:
            raise Inconclusive(
                f"Not accepted: {left_out[0].label} has fewer GPUs, so it sets the baseline "
                f"{name}. Select it too; or, to trust this layout, say why with "
                "--trtllm-accept-reason"
            )
        self._admitted[key.stem, name] = spec


def _outranks(session: Session, case: Case, wide: Deployment, key: Key) -> bool:
    """Return whether a test uses fewer GPUs than `wide` and shares its baseline for `key`.

    A user's own test may check any task, so it is taken to check that of `key`.
    """
    if case.spec.world_size >= wide.spec.world_size or case.weights != Case(wide.spec).weights:
        return False
    spec = session.resolved(case.spec)
    if spec.backend != wide.spec.backend or session.misfit(case):
        return False
    narrow = replace(wide, spec=with_checkpoint(spec, Path(wide.weights_dir)))
    return (
        narrow.declared_precision == wide.declared_precision
        and spec.server_id == wide.spec.server_id
        and (case.task is None or key in session.keys(narrow, case.task))
    )
