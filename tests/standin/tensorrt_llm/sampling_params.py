from dataclasses import dataclass, make_dataclass

from ._release import RELEASE, SAMPLING

if RELEASE >= "1.3":
    MAX_TOP_LOGPROBS = 100

_DEFAULTS = {"max_tokens": 32, "n": 1, "add_special_tokens": True, "skip_special_tokens": True}


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: dict | None = None


def _validate(self):
    self.best_of = self.best_of or self.n
    greedy = not self.use_beam_search and self.top_k is None and self.top_p is None
    if self.best_of < self.n or (greedy and self.best_of > 1):
        raise ValueError(f"best_of ({self.best_of}) does not suit n ({self.n}) or greedy decoding")
    if RELEASE >= "1.3" and (self.logprobs or 0) > MAX_TOP_LOGPROBS:
        raise ValueError(f"logprobs must be at most {MAX_TOP_LOGPROBS}")


SamplingParams = make_dataclass(
    "SamplingParams",
    [(name, object, _DEFAULTS.get(name)) for name in SAMPLING],
    namespace={"__post_init__": _validate},
    kw_only=True,
    slots=True,
)
