"""How to decode, and what to return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from .errors import ConfigError
from .validation import Checked, Count, NotNegative, Positive, number

_Share = Annotated[float, partial(number, low=0, high=1, above=True)]


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Checked):
    """Decoding is greedy unless `temperature`, `top_k` or `top_p` asks for sampling.

    The meanings are TensorRT-LLM's. Penalties count prompt tokens too, and act before the
    temperature. `min_length` counts generated tokens. Beams are ranked by cumulative logprob
    over length ** length_penalty. After each token top-p is multiplied by `top_p_decay`, down to
    `top_p_min`, and the token `top_p_reset_ids` restores it.
    """

    max_new_tokens: Count = 32
    min_length: int = 0
    beam_width: Count = 1
    top_k: Count | None = None
    top_p: _Share | None = None
    top_p_min: _Share | None = None
    top_p_decay: _Share | None = None
    top_p_reset_ids: int | None = None
    temperature: NotNegative | None = None
    seed: int | None = None
    repetition_penalty: Positive = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    length_penalty: float = 0.0
    beam_search_diversity_rate: NotNegative = 0.0
    early_stopping: bool = True
    end_id: int | None = None
    pad_id: int | None = None
    stop_words: Sequence[str] = ()
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_length > self.max_new_tokens:
            raise ConfigError(
                f"min_length {self.min_length} is above max_new_tokens {self.max_new_tokens}; "
                "lower it, as both count generated tokens"
            )
        if self.beam_width > 1 and not self.greedy:
            raise ConfigError("beam search does not sample; leave out temperature, top_k and top_p")
        decay = (self.top_p_min, self.top_p_decay, self.top_p_reset_ids)
        if self.top_p is None and decay != (None, None, None):
            raise ConfigError("top_p_min, top_p_decay and top_p_reset_ids need top_p; set it")

    @property
    def greedy(self) -> bool:
        unset = self.temperature is None and self.top_k is None and self.top_p is None
        return unset or self.temperature == 0 or self.top_k == 1


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Checked):
    """`logprobs=k` gives the chosen token and the k likeliest; 0 gives the chosen token alone.

    `prompt_logprobs` is the same for the prompt's tokens. Both are natural logs of the raw
    distribution, before penalties and temperature.
    """

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    context_logits: bool = False
    generation_logits: bool = False
    exclude_input_from_output: bool = True
