"""How vLLM rounds the weights that it quantises at load, and whether a server does that.

This follows the source of vLLM 0.26 to 0.32, in model_executor/layers/quantization/online/fp8.py.
`fp8_per_block` is left out, as some of its kernels round the weights a second time.
"""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import PurePosixPath

from ...core.deployment import Deployment
from ...core.llm import EngineInfo
from ...core.load_rounding import DENSE_FAMILIES, MOE_FAMILIES, LoadRounding, quantises_at_load
from ...core.quantization import Scheme
from ...core.spec import short_name

_WHOLE = Scheme("float", 8)
# A row is an output channel of a weight, and a token of an input.
_BY_ROW = Scheme("float", 8, (1, 0))
_E4M3_MAX = 448.0
# From this release on, tensor-parallel ranks agree on their scales. Before it, each has its own.
_SHARED_SCALES_SINCE = (0, 28)
# A build from source without its tags reports a version below this one, such as 0.1.dev1.
_FIRST_WITH_FP8 = (0, 4)
_UNCONFIRMED = (
    "this server is not known to be a vLLM that quantised the model's own files. If it is one, "
    "declare the quantization as fp8_per_tensor. If it loaded an export, name that as the "
    "checkpoint. Either gives a verdict without a baseline"
)


def declared_rounding(deployment: Deployment, dtype: str) -> LoadRounding | None:
    """Return how a recent vLLM in `dtype` rounds under the declared `quantization`, if we know."""
    is_known_family = deployment.shape.model_type in (*DENSE_FAMILIES, *MOE_FAMILIES)
    if not is_known_family or dtype == "float32" or not quantises_at_load(deployment):
        return None
    by_channel = LoadRounding(
        weights=_BY_ROW, top_code=_E4M3_MAX, dtype=dtype, inputs=_BY_ROW, expert_inputs=_BY_ROW
    )
    by_tensor = replace(
        by_channel, weights=_WHOLE, fused=True, by_reciprocal=True, expert_inputs=_WHOLE
    )
    roundings = {"fp8": by_tensor, "fp8_per_tensor": by_tensor, "fp8_per_channel": by_channel}
    return roundings.get(deployment.spec.quantization or "")


def with_server_rounding(
    info: EngineInfo, deployment: Deployment, vllm_path: str | None
) -> EngineInfo:
    """Return a server's description with its `rounding`, if the server bears the declared one out.

    `vllm_path` is the path or hub id that a vLLM server loaded, and None for any other server.
    """
    spec = deployment.spec
    rounding = declared_rounding(deployment, info.precision.dtype)
    if not rounding:
        return info
    # The bare name also fits an export, and other servers round in other ways under it.
    names = (short_name(spec.checkpoint or spec.model), PurePosixPath(deployment.weights_dir).name)
    if spec.quantization == "fp8" and short_name(str(vllm_path)) not in names:
        return replace(info, notes=(*info.notes, _UNCONFIRMED))
    shards = _separate_shards(deployment, info.versions.get("vllm", ""))
    return replace(info, rounding=replace(rounding, shards=shards)) if shards else info


def _separate_shards(deployment: Deployment, vllm_version: str) -> int | None:
    """Return how many shards of a matrix get scales of their own, or None if we cannot know."""
    spec, shape = deployment.spec, deployment.shape
    release = tuple(map(int, re.findall(r"\d+", vllm_version)[:2]))
    if spec.tp == 1 or release >= _SHARED_SCALES_SINCE:
        return 1
    # A replicated KV head has a scale on each rank, expert parallelism leaves experts whole, and
    # Phi-3's fused matrices are split piece by piece.
    is_split_evenly = spec.tp <= shape.kv_heads and spec.ep == 1 and shape.model_type != "phi3"
    return spec.tp if release >= _FIRST_WITH_FP8 and is_split_evenly else None
