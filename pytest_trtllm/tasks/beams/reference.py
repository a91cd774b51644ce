"""What a reference and a baseline store for each beam search.

The oracle is not loaded when an engine is judged, so the reference also keeps its scores for the
beams of a wider search. A healthy engine's beams are nearly always among them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from ...core.generation import GenerationOutput, Logprobs, Request
from ...core.llm import Oracle
from ...core.sampling import OutputConfig
from ...gates import floors
from ...store.references import Reference

Tokens = tuple[int, ...]
# The oracle also scores the beams of a search that is this many times as wide as the engine's.
_WIDER = 3


@dataclass(frozen=True)
class Deviation:
    """How far one beam search was from the oracle's, in a healthy run or in an accepted one.

    `error` is the absolute error of a beam's cumulative logprob, in nats. `missed` is the fraction
    of the oracle's beams that the search did not find.
    """

    error: float = 0.0
    missed: float = 0.0

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Deviation:
        """Parse a deviation as a baseline's row or a reference's noise floor stores it."""
        return cls(row["error"], row["missed"])

    def to_row(self) -> dict[str, float]:
        """Return this deviation as the JSON object that a baseline or a reference stores."""
        return {"error": self.error, "missed": self.missed}


@dataclass(frozen=True)
class OracleSearch:
    """The beams that the oracle found for one prompt.

    `cumulative_logprobs` maps each beam's tokens to its score. The beams of the search at the
    engine's width come first, best first, and those of the wider search follow. `noise_floors` has
    the deviation of healthy runs, by dtype.
    """

    cumulative_logprobs: Mapping[Tokens, float]
    noise_floors: Mapping[str, Deviation] = field(default_factory=dict)

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> OracleSearch:
        """Parse one row of a stored `beams` reference."""
        scores = dict(zip(map(tuple, row["beams"]), row["totals"], strict=True))
        noise_floors = {dtype: Deviation.from_row(floor) for dtype, floor in row["floors"].items()}
        return cls(scores, noise_floors)

    def to_row(self) -> dict[str, Any]:
        """Return the oracle's beams, their scores and the noise floors as a reference's row."""
        return {
            "beams": list(self.cumulative_logprobs),
            "totals": list(self.cumulative_logprobs.values()),
            "floors": {dtype: floor.to_row() for dtype, floor in self.noise_floors.items()},
        }

    @property
    def best_beam(self) -> Tokens:
        """Return the token ids of the oracle's best beam."""
        return next(iter(self.cumulative_logprobs))

    @property
    def best_logprob(self) -> float:
        """Return the cumulative logprob of the oracle's best beam, in nats."""
        return self.cumulative_logprobs[self.best_beam]

    def missed_fraction(self, output: GenerationOutput, width: int) -> float:
        """Return the fraction of the oracle's first `width` beams that `output` lacks."""
        returned_beams = {tuple(beam.token_ids) for beam in output.beams}
        expected_beams = list(self.cumulative_logprobs)[:width]
        return round(fmean(beam not in returned_beams for beam in expected_beams), 4)


def parse(reference: Reference) -> list[OracleSearch]:
    """Return the oracle's search for each prompt of a stored `beams` reference."""
    return [OracleSearch.from_row(row) for row in reference.rows]


def parse_baseline(baseline: Reference | None) -> list[Deviation] | None:
    """Return how far each accepted search was from the oracle's, or None without a baseline."""
    return [Deviation.from_row(row) for row in baseline.rows] if baseline else None


def record(oracle: Oracle, requests: Sequence[Request], width: int) -> list[OracleSearch]:
    """Run each beam search on the oracle, and measure its noise floor in the oracle's dtypes."""
    wider_requests = [_with_beam_width(request, _WIDER * width) for request in requests]
    outputs, wider_outputs = oracle.generate(requests), oracle.generate(wider_requests)
    searches = []
    for output, wider_output in zip(outputs, wider_outputs, strict=True):
        scores = {
            tuple(beam.token_ids): round(beam.cumulative_logprob or 0.0, 5)
            for beam in (*output.beams, *wider_output.beams)
        }
        searches.append(OracleSearch(scores))
    for dtype in oracle.dtypes:
        noise_floors = _noise_floors(oracle, requests, searches, width, dtype)
        if noise_floors is not None:
            searches = [
                replace(search, noise_floors={**search.noise_floors, dtype: floor})
                for search, floor in zip(searches, noise_floors, strict=True)
            ]
    return searches


def _noise_floors(
    oracle: Oracle,
    requests: Sequence[Request],
    searches: Sequence[OracleSearch],
    width: int,
    dtype: str,
) -> list[Deviation] | None:
    """Return how far a healthy run in `dtype` deviates from each of the float32 `searches`.

    The error is the worst among several runs that are teacher-forced along the best beam. Return
    None if every such run gives NaN or infinity.
    """
    greedy_requests = [
        replace(_with_beam_width(request, 1), output=OutputConfig(logprobs=0))
        for request in requests
    ]
    best_beams = [search.best_beam for search in searches]
    variants = oracle.force_decode(greedy_requests, best_beams, dtype).values()
    healthy_runs = list(filter(floors.is_healthy, variants))
    if not healthy_runs:
        return None
    outputs = None if dtype == "float32" else oracle.generate(requests, dtype)
    noise_floors = []
    for index, search in enumerate(searches):
        scores = [_cumulative_logprob(run[index], search.best_beam) for run in healthy_runs]
        error = round(max(abs(score - search.best_logprob) for score in scores), 5)
        missed = search.missed_fraction(outputs[index], width) if outputs else 0.0
        noise_floors.append(Deviation(error, missed))
    return noise_floors


def _cumulative_logprob(steps: Sequence[Logprobs], tokens: Tokens) -> float:
    """Return the sum of the logprobs that each of `steps` gives its token in `tokens`."""
    return sum(step[token] for step, token in zip(steps, tokens, strict=True))


def _with_beam_width(request: Request, beam_width: int) -> Request:
    """Return a copy of the request that searches with another beam width."""
    return replace(request, sampling=replace(request.sampling, beam_width=beam_width))
