"""The settings of a request: how to decode, and what to return beside the tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from .errors import ConfigError
from .validation import Checked, Count, NotNegative, Positive, number

# A number above 0 and up to 1.
_Fraction = Annotated[float, partial(number, low=0, high=1, above=True)]


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Checked):
    """How to choose a request's tokens, and when to stop. The settings mean what they do in
    TensorRT-LLM.

    Decoding is greedy unless `temperature`, `top_k` or `top_p` asks for sampling. An invalid value
    or combination is a ConfigError.

    - `max_new_tokens` and `min_length` are the most and the fewest tokens to generate. Neither
      counts the prompt.
    - `beam_width` above 1 selects beam search, which cannot be combined with sampling.
    - `top_k` samples from the k likeliest tokens, and `top_p` from the likeliest ones whose
      probabilities add up to p.
    - `top_p_decay` multiplies top-p after each token, down to `top_p_min`. Generating the token
      `top_p_reset_ids` restores it. All three need `top_p`.
    - `temperature` divides the logits. At 0, decoding is greedy.
    - `seed` seeds this request's sampling.
    - `repetition_penalty` scales down the logits of tokens that have occurred, `presence_penalty`
      is subtracted from them once, and `frequency_penalty` once for each occurrence. Penalties
      count the prompt's tokens too, and act before the temperature.
    - `output_presence_penalty` and `output_frequency_penalty` count only the generated tokens. They
      are the presence and frequency penalties of OpenAI's API, vLLM and SGLang.
      `output_repetition_penalty` is SGLang's repetition penalty, which leaves out the prompt too.
    - `length_penalty` ranks beams by cumulative logprob / length ** length_penalty.
    - `beam_search_diversity_rate` is TensorRT-LLM's setting for making beams differ from each
      other.
    - `early_stopping` ends a beam search as soon as `beam_width` beams have finished.
    - `end_id` and `pad_id` replace the model's end-of-sequence and padding token ids.
    - `stop_words` are strings that end generation, and are cut from the text.
    - `ignore_eos` keeps generating past an end-of-sequence token.
    - `json_schema` constrains the output to JSON that fits this schema (guided decoding).
    """

    max_new_tokens: Count = 32
    min_length: int = 0
    beam_width: Count = 1
    top_k: Count | None = None
    top_p: _Fraction | None = None
    top_p_min: _Fraction | None = None
    top_p_decay: _Fraction | None = None
    top_p_reset_ids: int | None = None
    temperature: NotNegative | None = None
    seed: int | None = None
    repetition_penalty: Positive = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    output_repetition_penalty: Positive = 1.0
    output_presence_penalty: float = 0.0
    output_frequency_penalty: float = 0.0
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
        decay_settings = (self.top_p_min, self.top_p_decay, self.top_p_reset_ids)
        if self.top_p is None and any(value is not None for value in decay_settings):
            raise ConfigError("top_p_min, top_p_decay and top_p_reset_ids need top_p; set it")

    @property
    def greedy(self) -> bool:
        """Whether decoding involves no sampling, which is also true of beam search.

        That is so if temperature, top-k and top-p are all unset, if the temperature is 0, or if
        top-k is 1.
        """
        unset = self.temperature is None and self.top_k is None and self.top_p is None
        return unset or self.temperature == 0 or self.top_k == 1


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Checked):
    """What a request returns beside its text and token ids.

    - `logprobs=k` returns, at each generated step, the logprobs of the chosen token and of the k
      likeliest tokens. 0 returns the chosen token's alone, and None returns nothing.
    - `prompt_logprobs` does the same for the prompt's tokens.
    - `context_logits` and `generation_logits` return the logits of the whole vocabulary at each
      position of the prompt, and at each generated step.
    - `exclude_input_from_output=False` puts the prompt in front of the generated output.

    Logprobs are natural logarithms of the model's raw distribution, before penalties and
    temperature.
    """

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    context_logits: bool = False
    generation_logits: bool = False
    exclude_input_from_output: bool = True
