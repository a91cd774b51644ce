"""The faults that `selfcheck` and the detection benchmark plant. No gate or task imports this.

Their code is in backends/transformers/faults. An entry is never dropped for being missed.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..core.deployment import Deployment
from ..core.pooling import EMBEDDING, RERANK, SPEECH


@dataclass(frozen=True)
class Fault:
    """One fault that the embedded engine can be told to have.

    Attributes:
        area: The part of an engine that it is in, such as "KV cache".
        suite: The suite that is designed to catch it.
        needs: The features without which it cannot exist, such as "tp" or "lora".
    """

    name: str
    area: str
    suite: str
    needs: tuple[str, ...]


def _faults(area: str, suite: str, *names: str, needs: tuple[str, ...] = ()) -> list[Fault]:
    """Return a Fault for each of the names, all with the same area, suite and needs."""
    return [Fault(name, area, suite, needs) for name in names]


_SAMPLING_FAULTS = ("ignored-temperature", "ignored-top-k", "ignored-top-p", "hidden-top-k")
_PENALTY_FAULTS = (f"ignored-{kind}-penalty" for kind in ("repetition", "presence", "frequency"))
FAULTS = (
    *_faults("weights", "drift", "nan", "skipped-feed-forward", "lost-head"),
    *_faults("weights", "drift", "int4-weights", "fp8-weights", "int8-weights", "norm-epsilon"),
    *_faults("KV cache", "drift", "fp8-kv-cache", "int8-kv-cache", "lost-kv-entry"),
    *_faults("KV cache", "long", "decode-forgets"),
    *_faults("KV cache", "reuse", "cache-near-prefix", needs=("reuse",)),
    *_faults("KV cache", "pressure", "stale-block", needs=("reuse",)),
    *_faults(
        "positions", "drift", "decode-position", "position-limit", "rope-base", "rope-base-10"
    ),
    *_faults("attention", "drift", "attention-scale", "attention-scale-1"),
    *_faults("one layer", "drift", "scaled-matrix", "swapped-heads", "transposed-tile"),
    *_faults("one layer", "drift", "lost-channels", "shifted-norm", "int4-matrix"),
    *_faults("activations", "drift", "embedding-scale", "fp8-activations", "int8-activations"),
    *_faults("activations", "drift", "clipped-activations", "fp8-embeddings"),
    *_faults("experts", "drift", "lost-expert", "swapped-experts", "fewer-experts"),
    *_faults("attention", "long", "window-off-by-one"),
    *_faults("batching", "drift", "bad-row"),
    *_faults("batching", "ragged", "padding-leak"),
    *_faults("batching", "sampler", "leaking-settings"),
    *_faults("sharding", "drift", "dropped-all-reduce", "doubled-all-reduce", needs=("tp",)),
    *_faults("sharding", "drift", "dropped-handover", "doubled-handover", needs=("pp",)),
    *_faults("LoRA", "lora", "ignored-alpha", "swapped-adapters", "stale-adapter", needs=("lora",)),
    *_faults("LoRA", "lora", "cache-ignores-adapter", needs=("lora", "reuse")),
    *_faults("tokenizer", "text", "doubled-bos", "split-stop-word", "streamed-stop-word"),
    *_faults("tokenizer", "text", "broken-character", "ignored-eos"),
    *_faults("sampler", "drift", "wrong-token"),
    *_faults("sampler", "text", "ignored-min-length"),
    *_faults("sampler", "sampler", *_SAMPLING_FAULTS, *_PENALTY_FAULTS),
    *_faults("sampler", "sampler", "penalty-misses-output", "ignored-seed"),
    *_faults("sampler", "beams", "stale-beam-cache", needs=("beams",)),
)
IMAGE_FAULTS = (
    *_faults("images", "drift", "swapped-channels", "other-normalisation", "nearest-resize"),
    *_faults("images", "drift", "other-resize-filter", "ignored-exif", "black-background"),
    *_faults("images", "drift", "ignored-palette", "swapped-images", "stale-image-cache"),
    *_faults("vision tower", "drift", "skipped-vision-mlp", "scaled-vision-matrix"),
    *_faults("vision tower", "drift", "lost-vision-head", "int4-vision-tower"),
    *_faults("connector", "drift", "scaled-connector", "shifted-image-tokens"),
)
_ENCODER_FAULTS = ("attended-padding", "cut-left", "reordered", "scaled-matrix")
# The faults of each kind of model that is no language model.
FAULTS_BY_KIND = {
    SPEECH: (
        *_faults("audio", "drift", "wrong-sample-rate", "aliasing", "dropped-channel", "cut-audio"),
        *_faults("audio", "drift", "swapped-clips", "stale-audio-cache", "batch-wide-maximum"),
        *_faults("audio", "drift", "other-mel-normalisation", "other-mel-scale"),
        *_faults("weights", "drift", "scaled-encoder-matrix", "lost-encoder-head"),
        *_faults("weights", "drift", "lost-cross-attention-head"),
    ),
    EMBEDDING: (
        *_faults("pooling", EMBEDDING, "wrong-pooling", "no-normalisation", "pooled-padding"),
        *_faults("encoder", EMBEDDING, "no-prefix", *_ENCODER_FAULTS),
    ),
    RERANK: (*_faults("encoder", RERANK, "no-token-types", "wrong-activation", *_ENCODER_FAULTS),),
}


def faults_of(deployment: Deployment) -> tuple[Fault, ...]:
    """Return the faults that are made for the deployment's kind of model."""
    if deployment.model_kind:
        return FAULTS_BY_KIND[deployment.model_kind]
    return (*FAULTS, *IMAGE_FAULTS) if deployment.shape.takes_images else FAULTS
