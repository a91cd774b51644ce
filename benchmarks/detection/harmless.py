"""Changes that move rounding and nothing else. An alarm on one of them is false."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Harmless:
    """A change of configuration that moves only rounding.

    `fields` and `options` change the spec. `reverse` submits each batch backwards.
    """

    name: str
    fields: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    reverse: bool = False


HARMLESS = (
    Harmless("eager attention", options={"attention": "eager"}),
    Harmless("batches of 7", {"max_batch_size": 7}),
    Harmless("reversed order", reverse=True),
    Harmless("two threads", options={"threads": 2}),
    Harmless("paged cache", options={"kv_cache_config": {"enable_block_reuse": True}}),
    Harmless("tp 2", {"tp": 2}),
    Harmless("pp 2", {"pp": 2}),
    Harmless("CPU for GPU", {"device": "cpu"}),
    Harmless("llama.cpp", {"backend": "openai"}),
)
