"""The faults that `selfcheck` and the detection benchmark plant. No gate or task imports this.

Their code is in backends/transformers/faults. An entry is never dropped for being missed.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """`suite` is the one made for its situation. It can only exist in an engine with `needs`."""

    name: str
    area: str
    suite: str = "drift"
    needs: tuple[str, ...] = ()


FAULTS = (
    Fault("nan", "weights"),
    Fault("skipped-feed-forward", "weights"),
    Fault("lost-head", "weights"),
    Fault("int4-weights", "weights"),
    Fault("fp8-weights", "weights"),
    Fault("int8-weights", "weights"),
    Fault("norm-epsilon", "weights"),
    Fault("fp8-kv-cache", "KV cache"),
    Fault("int8-kv-cache", "KV cache"),
    Fault("lost-kv-entry", "KV cache"),
    Fault("decode-forgets", "KV cache", "long"),
    Fault("cache-near-prefix", "KV cache", "reuse", ("reuse",)),
    Fault("stale-block", "KV cache", "pressure", ("reuse",)),
    Fault("decode-position", "positions"),
    Fault("position-limit", "positions"),
    Fault("rope-base", "positions"),
    Fault("attention-scale", "attention"),
    Fault("window-off-by-one", "attention", "long"),
    Fault("bad-row", "batching"),
    Fault("padding-leak", "batching", "ragged"),
    Fault("leaking-settings", "batching", "sampler"),
    Fault("dropped-all-reduce", "sharding", needs=("tp",)),
    Fault("doubled-all-reduce", "sharding", needs=("tp",)),
    Fault("dropped-handover", "sharding", needs=("pp",)),
    Fault("doubled-handover", "sharding", needs=("pp",)),
    Fault("ignored-alpha", "LoRA", "lora", ("lora",)),
    Fault("swapped-adapters", "LoRA", "lora", ("lora",)),
    Fault("stale-adapter", "LoRA", "lora", ("lora",)),
    Fault("cache-ignores-adapter", "LoRA", "lora", ("lora", "reuse")),
    Fault("doubled-bos", "tokenizer", "text"),
    Fault("split-stop-word", "tokenizer", "text"),
    Fault("streamed-stop-word", "tokenizer", "text"),
    Fault("broken-character", "tokenizer", "text"),
    Fault("ignored-eos", "tokenizer", "text"),
    Fault("wrong-token", "sampler"),
    Fault("ignored-min-length", "sampler", "text"),
    Fault("ignored-temperature", "sampler", "sampler"),
    Fault("ignored-top-k", "sampler", "sampler"),
    Fault("ignored-top-p", "sampler", "sampler"),
    Fault("hidden-top-k", "sampler", "sampler"),
    Fault("ignored-repetition-penalty", "sampler", "sampler"),
    Fault("ignored-presence-penalty", "sampler", "sampler"),
    Fault("ignored-frequency-penalty", "sampler", "sampler"),
    Fault("penalty-misses-output", "sampler", "sampler"),
    Fault("ignored-seed", "sampler", "sampler"),
    Fault("stale-beam-cache", "sampler", "beams", ("beams",)),
)
