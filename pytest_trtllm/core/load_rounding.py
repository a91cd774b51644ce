"""How an engine rounds unquantised weights while it loads them, so that the oracle can do the same.

This is known only for the model families below. In each of them an engine quantises every
attention and feed-forward projection, and leaves the embeddings, the head and any router alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .quantization import Quantization, Scheme
from .shards import safetensors_files

if TYPE_CHECKING:
    from .deployment import Deployment

# By `model_type`: the dense families, and the mixtures of experts whose routers vLLM leaves alone.
DENSE_FAMILIES = (
    "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite", "phi3",
    "gpt_neox",
)  # fmt: skip
MOE_FAMILIES = ("mixtral", "granitemoe", "qwen2_moe", "olmoe")


@dataclass(frozen=True, kw_only=True)
class LoadRounding:
    """The rounding that an engine applies to a model's projections as it loads them.

    Attributes:
        weights: The format of the weights, and which of them share a scale. A block that does not
            divide a row is widened to the whole row.
        top_code: The code that a block's largest magnitude is scaled to, before clipping.
        dtype: The dtype that the weights are cast to before they are rounded.
        fused: Whether the query, key and value projections are rounded as one matrix, and so are
            the gate and up projections.
        shards: The number of tensor-parallel shards of a matrix that are rounded separately.
        by_reciprocal: Whether the weights are multiplied by 1 / scale instead of being divided.
            Half-precision weights often lie midway between two codes, where that matters.
        ties_away: Whether such a weight is rounded away from zero, instead of to the even code.
        scale_dtype: The dtype in which the scales are kept for dequantising.
        inputs: The format of each projection's input, or None if it is not quantised.
        expert_inputs: The same for the projections of routed experts.
    """

    weights: Scheme
    top_code: float
    dtype: str
    fused: bool = False
    shards: int = 1
    by_reciprocal: bool = False
    ties_away: bool = False
    scale_dtype: str = "float32"
    inputs: Scheme | None = None
    expert_inputs: Scheme | None = None


def quantises_at_load(deployment: Deployment) -> bool:
    """Return whether the spec asks for quantised weights, and its files are plain safetensors."""
    if not deployment.spec.quantization:
        return False
    files = (deployment.original, deployment.weights)
    if any(config.quantization or config.stored != Quantization() for config in files):
        return False
    folders = (deployment.model_dir, deployment.weights_dir)
    return all(safetensors_files(Path(folder)) for folder in folders)
