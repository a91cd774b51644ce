"""Which part of an engine's precision a reference already accounts for.

An export's own reference is recorded from its dequantised weights. Against that reference the
engine's quantisation is no longer a source of drift, and only the rest needs a noise floor.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..core.deployment import Deployment
from ..core.precision import Precision
from ..store.references import Reference


def covered_by_own_oracle(deployment: Deployment) -> dict[str, Any]:
    """Return the facts of an export's own reference that say which formats it accounts for."""
    formats = [deployment.spec.quantization]
    if deployment.cache:
        formats.append(deployment.cache_dtype)
    return {"covers": list(filter(None, formats)), "simulated": deployment.quantises_at_run_time}


def uncovered_precision(reference: Reference, precision: Precision) -> Precision:
    """Return the precision without the quantisation that the reference accounts for."""
    covers = reference.facts.get("covers", ())
    if precision.quantization in covers:
        precision = replace(precision, quantization=None)
    if precision.kv_cache_dtype in covers:
        precision = replace(precision, kv_cache_dtype=None)
    # Only the half-precision floors are simulated, and float16 adds nothing to 8-bit rounding.
    if reference.facts.get("simulated") and precision.dtype == "float32":
        precision = replace(precision, dtype="float16")
    return precision
