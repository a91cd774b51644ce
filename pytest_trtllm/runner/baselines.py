"""Which tests share a baseline, and which of them may set it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..core.deployment import Deployment
from ..core.errors import Inconclusive
from ..core.precision import Precision
from ..core.spec import LLMSpec
from ..formats.checkpoints import with_checkpoint
from ..store.references import Key, References
from .cases import Case, server_id
from .session import Session


def baseline_names(spec: LLMSpec, backend: str, precision: Precision) -> list[str]:
    """A server's own baseline, and then the one that it shares until it has its own."""
    shared = f"{backend}-{spec.weights_name}-{precision}"
    server = server_id(spec.url, spec.server)
    return [f"{shared}-{server}", shared] if server else [shared]


def baseline_name(references: References, key: Key, names: Sequence[str]) -> str:
    """The one of `baseline_names` that is in force."""
    return names[0] if names[1:] and references.find(key, names[0]) else names[-1]


@dataclass
class Layouts:
    """The layout with the fewest GPUs sets a baseline, or a fault of sharding would be the floor.

    `selected` and `deselected` are the tests that have not made a check in this process.
    """

    selected: list[Case] = field(default_factory=list)
    deselected: list[Case] = field(default_factory=list)
    _narrowest: dict[tuple[str, str], LLMSpec] = field(default_factory=dict)

    def checked(self, case: Case | None) -> None:
        if case in self.selected:
            self.selected.remove(case)

    def admit(
        self, session: Session, deployment: Deployment, key: Key, name: str, *, accepted: bool
    ) -> None:
        """Before each check while accepting. `accepted` says that this run has set the baseline."""
        spec = deployment.spec
        earlier = self._narrowest.get((key.stem, name), spec)
        if accepted:
            if spec.world_size < earlier.world_size:
                raise Inconclusive(
                    f"{earlier.label} has set the baseline {name}, though {spec.label} has fewer "
                    "GPUs; check that one first, and accept again"
                )
            return

        def narrower(cases: list[Case]) -> list[LLMSpec]:
            return [case.spec for case in cases if _outranks(session, case, deployment, key)]

        due = [earlier] if earlier.world_size < spec.world_size else narrower(self.selected)
        if due:
            raise Inconclusive(
                f"Not accepted: {due[0].label} has fewer GPUs, so it sets the baseline {name}, and "
                "it has not done so here. Accept both in one run; or, to trust this layout "
                "instead, select it with -m or -k and say why with --trtllm-accept-reason"
            )
        if not session.settings.accept_reason and (absent := narrower(self.deselected)):
            raise Inconclusive(
                f"Not accepted: {absent[0].label} has fewer GPUs, so it sets the baseline {name}. "
                "Select it too; or, to trust this layout, say why with --trtllm-accept-reason"
            )
        self._narrowest[key.stem, name] = spec


def _outranks(session: Session, case: Case, wide: Deployment, key: Key) -> bool:
    """Whether it is narrower and has the same baseline. A user's own test may check any task."""
    ours = wide.spec
    if case.spec.world_size >= ours.world_size or case.weights != Case(ours).weights:
        return False
    spec, weights = session.resolved(case.spec), Path(wide.weights_dir)
    if spec.backend != ours.backend or session.misfit(case):
        return False
    narrow = replace(wide, spec=with_checkpoint(spec, weights))
    return (
        narrow.declared_precision == wide.declared_precision
        and spec.server_id == ours.server_id
        and (case.task is None or key in session.keys(narrow, case.task))
    )
