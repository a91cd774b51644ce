"""A drift task's stored reference and baseline, parsed into typed records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.generation import Logprobs, Request
from ...core.precision import DTYPES
from ...store.references import Reference
from . import identical, oracle_paths, original_weights
from .direction import Array, packed, unpacked
from .oracle_paths import OraclePath, pack_drift, unpack_drift
from .signatures import Signatures, unsigned_dtypes


@dataclass(frozen=True)
class DriftReference:
    """What the oracle gave for a drift task's requests.

    `paths` has one path for each request. It is empty for the unbroken decode, which follows the
    engine's own path. `floor_dtypes` are the dtypes for which every request has a noise floor, and
    `unsigned_dtypes` those for which recording again would add fault signatures. `is_simulated`
    says that the floors simulate an export's quantised activations or KV cache. For a quantised
    export, `original_logprobs` has the original model's logprobs by request and step; it is None
    if they were not recorded.
    """

    paths: Sequence[OraclePath]
    floor_dtypes: Sequence[str] = ()
    signatures: Signatures = field(default_factory=Signatures)
    unsigned_dtypes: Sequence[str] = ()
    is_simulated: bool = False
    original_logprobs: Sequence[Sequence[Logprobs]] | None = None

    @classmethod
    def parse(cls, stored: Reference, requests: Sequence[Request]) -> DriftReference:
        """Parse a stored reference, given the requests that it was recorded for."""
        rows = stored.rows
        has_paths = bool(rows) and all("ids" in row for row in rows)
        return cls(
            paths=oracle_paths.paths_of(rows, requests) if has_paths else (),
            floor_dtypes=[dtype for dtype in DTYPES if all(dtype in row["floors"] for row in rows)],
            signatures=Signatures.parse(stored),
            unsigned_dtypes=unsigned_dtypes(stored),
            is_simulated=bool(stored.facts.get("simulated")),
            original_logprobs=original_weights.logprobs(stored),
        )


@dataclass(frozen=True)
class BaselineRequest:
    """How one request of an accepted run drifted from the oracle.

    `drift` is by level of evidence and then by step, with None for a step that the run did not
    reach. `residuals` are its signed errors (see `direction`), or None if they were not computed.
    Only the speculation suite stores `tokens_per_step`.
    """

    stage: str
    drift: Mapping[str, Sequence[float | None]]
    residuals: Array | None = None
    tokens_per_step: float | None = None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> BaselineRequest:
        """Parse one row of a stored baseline."""
        return cls(
            stage=row.get("stage", ""),
            drift={level: unpack_drift(values) for level, values in row["drift"].items()},
            residuals=unpacked(row["residual"]) if "residual" in row else None,
            tokens_per_step=row.get("tokens_per_step"),
        )

    def to_row(self) -> dict[str, Any]:
        """Return this request as a row of a stored baseline, without the fields that are unset."""
        drift = {level: pack_drift(values) for level, values in self.drift.items()}
        row: dict[str, Any] = {"drift": drift}
        if self.stage:
            row["stage"] = self.stage
        if self.residuals is not None:
            row["residual"] = packed(self.residuals)
        if self.tokens_per_step is not None:
            row["tokens_per_step"] = self.tokens_per_step
        return row


@dataclass(frozen=True)
class DriftBaseline:
    """An accepted run, whose drift takes the place of the noise floor.

    Later runs are judged at its `evidence_level`. `requests` is empty for the unbroken decode,
    which stores a rate of drift instead. `checksums` are those of its logprobs, if it has any.
    """

    evidence_level: str
    requests: Sequence[BaselineRequest]
    checksums: identical.Checksums = field(default_factory=dict)

    @classmethod
    def parse(cls, stored: Reference) -> DriftBaseline:
        """Parse a stored baseline of a drift task."""
        requests = [BaselineRequest.from_row(row) for row in stored.rows if "drift" in row]
        return cls(stored.facts["evidence"], requests, stored.facts.get(identical.FACT, {}))

    @property
    def has_residuals(self) -> bool:
        """Whether it stores the signed errors that the test for systematic bias needs."""
        return bool(self.requests) and self.requests[0].residuals is not None

    def of_stage(self, name: str) -> list[BaselineRequest]:
        """Return the requests of the stage with this name, in their order of submission."""
        return [request for request in self.requests if request.stage == name]
