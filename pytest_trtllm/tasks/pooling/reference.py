"""Recording and reading the reference of an embedding model or a reranker."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...core.pooling import EMBEDDING, Pooling, PoolingBatch, PoolingOracle, Vector
from ..task import Recording

# Only this many texts of each batch are run with each probe, which keeps the file small.
_PROBED_TEXTS = 3
# A sigmoid is taken back to its logit within these bounds, which are about 28 logits from zero.
_LEAST_SCORE = 1e-12


@dataclass(frozen=True)
class Expected:
    """What the reference stores for one text.

    Attributes:
        tokens: The length of the input that the model reads.
        floors: The largest error among the oracle's healthy runs, by dtype.
        probes: The vector under each known fault, by the fault's name. Most texts have none.
    """

    text: str
    tokens: int
    vector: Vector
    floors: Mapping[str, float]
    probes: Mapping[str, Vector]


def error(pooling: Pooling, expected: Vector, actual: Vector, resolution: float = 0.0) -> float:
    """Return an embedding's distance from the expected one relative to its length, or a score's.

    Scores are compared as logits. Near 1, a sigmoid's own rounding is worth many logits, so a
    relative difference of up to `resolution` in it does not count.
    """
    if pooling.kind == EMBEDDING:
        return math.dist(expected, actual) / math.hypot(*expected)
    [right], [score] = expected, actual
    if not pooling.sigmoid:
        return abs(score - right)
    nearest = min(max(right, score * (1 - resolution)), score * (1 + resolution))
    return abs(_logit(nearest) - _logit(right))


def _logit(score: float) -> float:
    """Return the logit whose sigmoid is this score, kept finite for a score at or beyond 0 or 1."""
    return math.log(max(score, _LEAST_SCORE) / max(1 - score, _LEAST_SCORE))


def record(oracle: PoolingOracle, pooling: Pooling, batches: Sequence[PoolingBatch]) -> Recording:
    """Return a row for each batch, with its texts' float32 vectors, noise floors and probes."""
    float32_runs = [oracle.pool_variants(batch, "float32") for batch in batches]
    rows: list[dict[str, Any]] = []
    for batch, (vectors, *_) in zip(batches, float32_runs, strict=True):
        probes = oracle.pool_probes(replace(batch, texts=batch.texts[:_PROBED_TEXTS]))
        rows.append(
            {
                "batch": vars(batch),
                "tokens": oracle.input_lengths(batch),
                "vectors": list(map(_packed, vectors)),
                "probes": {name: list(map(_packed, probed)) for name, probed in probes.items()},
                "floors": {},
            }
        )
    for dtype in oracle.dtypes:
        for row, batch, float32_run in zip(rows, batches, float32_runs, strict=True):
            runs = float32_run if dtype == "float32" else oracle.pool_variants(batch, dtype)
            # A model that overflows in this dtype has no noise floor there.
            if all(math.isfinite(sum(vector)) for run in runs for vector in run):
                row["floors"][dtype] = [
                    float(f"{max(error(pooling, right, vector) for vector in vectors):.3g}")
                    for right, *vectors in zip(float32_run[0], *runs, strict=True)
                ]
    return Recording(rows)


def expectations(row: Mapping[str, Any]) -> list[Expected]:
    """Return what one row of a reference stores for each text of its batch."""
    return [
        Expected(
            text=text,
            tokens=row["tokens"][index],
            vector=_unpacked(row["vectors"][index]),
            floors={dtype: floors[index] for dtype, floors in row["floors"].items()},
            probes={
                name: _unpacked(vectors[index])
                for name, vectors in row["probes"].items()
                if index < len(vectors)
            },
        )
        for index, text in enumerate(row["batch"]["texts"])
    ]


def _packed(vector: Vector) -> str | float:
    """Return a score as it is, and an embedding as the Base64 of its float32 values."""
    if len(vector) == 1:
        return vector[0]
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _unpacked(stored: str | float) -> Vector:
    """Return the vector that `_packed` gave this value for."""
    if not isinstance(stored, str):
        return [stored]
    return [value for (value,) in struct.iter_unpack("<f", base64.b64decode(stored))]
