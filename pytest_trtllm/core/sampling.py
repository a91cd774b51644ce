"""How to decode, and what to return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import validation as check
from .errors import ConfigError
from .frozen import freeze


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """Decoding is greedy unless `temperature`, `top_k` or `top_p` asks for sampling.

    The meanings are TensorRT-LLM's. Penalties count prompt tokens too, and act before the
    temperature. `min_length` counts generated tokens. Beams are ranked by cumulative logprob
    over length ** length_penalty. After each token top-p is multiplied by `top_p_decay`, down to
    `top_p_min`, and the token `top_p_reset_ids` restores it.
    """

    max_new_tokens: int = 32
    min_length: int = 0
    beam_width: int = 1
    top_k: int | None = None
    top_p: float | None = None
    top_p_min: float | None = None
    top_p_decay: float | None = None
    top_p_reset_ids: int | None = None
    temperature: float | None = None
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    length_penalty: float = 0.0
    beam_search_diversity_rate: float = 0.0
    early_stopping: bool = True
    end_id: int | None = None
    pad_id: int | None = None
    stop_words: Sequence[str] = ()
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check.whole("max_new_tokens", self.max_new_tokens, 1)
        check.whole("min_length", self.min_length)
        check.whole("beam_width", self.beam_width, 1)
        check.whole("top_k", self.top_k, 1, optional=True)
        for name in ("top_p", "top_p_min", "top_p_decay"):
            check.number(name, getattr(self, name), 0, 1, above=True, optional=True)
        for name in ("top_p_reset_ids", "seed", "end_id", "pad_id"):
            check.whole(name, getattr(self, name), optional=True)
        check.number("temperature", self.temperature, 0, optional=True)
        check.number("repetition_penalty", self.repetition_penalty, 0, above=True)
        check.number("beam_search_diversity_rate", self.beam_search_diversity_rate, 0)
        for name in ("presence_penalty", "frequency_penalty", "length_penalty"):
            check.number(name, getattr(self, name))
        check.flag("early_stopping", self.early_stopping)
        check.flag("ignore_eos", self.ignore_eos)
        if not isinstance(self.stop_words, list | tuple):
            raise ConfigError(f"stop_words is {self.stop_words!r}; give a list of strings")
        for word in self.stop_words:
            check.text("a stop word", word)
        if not isinstance(self.json_schema, Mapping | None):
            raise ConfigError(f"json_schema is {self.json_schema!r}; give a mapping")
        object.__setattr__(self, "stop_words", tuple(self.stop_words))
        object.__setattr__(self, "json_schema", freeze(self.json_schema))
        self._check_combination()

    def _check_combination(self) -> None:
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
class OutputConfig:
    """`logprobs=k` gives the chosen token and the k likeliest; 0 gives the chosen token alone.

    `prompt_logprobs` is the same for the prompt's tokens. Both are natural logs of the raw
    distribution, before penalties and temperature.
    """

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    context_logits: bool = False
    generation_logits: bool = False
    exclude_input_from_output: bool = True

    def __post_init__(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            check.whole(name, getattr(self, name), optional=True)
        for name in ("context_logits", "generation_logits", "exclude_input_from_output"):
            check.flag(name, getattr(self, name))
