"""Giving each row of a batch its own adapter, whatever kind of batch the engine uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from ....core.generation import Adapter
from ..batch import Batch


class Adapters(Protocol):
    def use(self, adapters: Sequence[Adapter | None]) -> None:
        """From now on, apply these to the model's rows, one each."""


def adapted(kind: type[Batch], adapters: Adapters) -> type[Batch]:
    class Adapted(kind):  # type: ignore[valid-type, misc]
        # An encoder runs in `prefill`, outside `forward`.
        def prefill(self, keep: int = 1) -> Any:
            adapters.use([row.request.adapter for row in self.rows])
            return super().prefill(keep)

        def forward(self, ids: Any, keep: int) -> Any:
            adapters.use([row.request.adapter for row in self.rows])
            return super().forward(ids, keep)

    return Adapted
