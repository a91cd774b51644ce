"""What the `similarity` suite's references and baselines store, parsed into typed records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ...core.generation import GenerationOutput, Request
from ...core.llm import Oracle
from ...gates import distance
from ...gates.outliers import ROUTING_FLIP_MARGIN
from ...store.references import Reference
from ..drift import oracle_paths, signatures
from ..drift.oracle_paths import OraclePath
from ..task import Recording

# A token is a near-tie when the oracle loses less probability by it than this many noise floors.
NEAR_TIE = 12.0
# The only level of evidence for which this suite records a noise floor.
_LEVEL = "top-k"


@dataclass(frozen=True)
class StoredText:
    """The text that the oracle, or an accepted run, generated for one prompt.

    `path` has its tokens and each step's top logprobs. It is None for a baseline whose engine did
    not report those.
    """

    text: str
    path: OraclePath | None

    @classmethod
    def from_row(cls, row: Mapping[str, Any], request: Request) -> StoredText:
        """Parse one row of a stored reference or baseline, given the request that it is for."""
        return cls(row["text"], OraclePath.from_row(row, request) if "ids" in row else None)


@dataclass(frozen=True)
class NearTieAllowance:
    """How much less likely than the oracle's choice a token may be, and still be due to rounding.

    For each step of one request, `noise_floors` has the drift of a healthy run. `routing_flips` has
    the drift if a mixture's near-tied routings all flip, and is empty if that is not recorded.
    """

    noise_floors: Sequence[float]
    routing_flips: Sequence[float]

    @classmethod
    def parse(cls, stored: Reference, index: int, dtype: str) -> NearTieAllowance:
        """Read the allowance for one request of a reference. An unrecorded dtype has no noise."""
        floors = stored.rows[index]["floors"]
        packed = floors[dtype][_LEVEL] if dtype in floors else [0]
        noise_floors = [floor or 0.0 for floor in oracle_paths.unpack_drift(packed)]
        return cls(noise_floors, signatures.rerouted(stored, index, dtype) or [])

    def at(self, position: int) -> float:
        """Return the largest gap in probability that counts as a near-tie at this output position.

        It grows with that step's noise floor, which counts as at least the request's mean floor.
        """
        floor = fmean(self.noise_floors)
        if position < len(self.noise_floors):
            floor = max(floor, self.noise_floors[position])
        routing_flip = self.routing_flips[position] if position < len(self.routing_flips) else 0.0
        return NEAR_TIE * (floor + distance.EPSILON) + 2 * ROUTING_FLIP_MARGIN * routing_flip


def parse_texts(stored: Reference | None, requests: Sequence[Request]) -> list[StoredText]:
    """Return a reference's or baseline's text for each request; none if it is None or empty."""
    if not stored or not stored.rows:
        return []
    return [StoredText.from_row(*pair) for pair in zip(stored.rows, requests, strict=True)]


def mean_noise_floor(oracle_texts: Sequence[StoredText], dtype: str) -> float:
    """Return a healthy run's mean drift in `dtype` over all steps, or 0 if none is recorded."""
    floors: list[float] = []
    for text in oracle_texts:
        if text.path and dtype in text.path.floors:
            floors += [floor or 0.0 for floor in text.path.floor(dtype, _LEVEL)]
    return fmean(floors) if floors else 0.0


def record(oracle: Oracle, requests: Sequence[Request]) -> Recording:
    """Return the oracle's greedy output for each request: its text, logprobs and noise floors."""
    recording = oracle_paths.record(oracle, requests, [_LEVEL])
    rows = []
    for row, request in zip(recording.rows, requests, strict=True):
        tokens = OraclePath.from_row(row, request).tokens
        if tokens[-1] in oracle.info.end_ids:
            tokens = tokens[:-1]
        rows.append({**row, "text": oracle.decode(tokens)})
    return Recording(rows, recording.facts)


def baseline_row(output: GenerationOutput) -> dict[str, Any]:
    """Return an output as a baseline's row: its text, and its top logprobs if it has any."""
    if not output.logprobs:
        return {"text": output.text}
    return {"text": output.text, **oracle_paths.row_of(output)}
