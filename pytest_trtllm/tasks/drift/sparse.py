"""The long prompts that `drift` adds for a model with sparse attention, such as DeepSeek-V3.2.

Such a model's indexer picks the tokens to attend to. In a short context it picks them all, so short
prompts test neither the indexer's weights nor its kernels.
"""

from __future__ import annotations

from itertools import islice

from ...core.deployment import ModelShape
from ...core.generation import Request
from ...core.sampling import SamplingConfig
from ..filler import filler_text, random_spans

STAGE = "sparse"
DIAGNOSIS = "where attention is sparse only: the indexer, its cache or the sparse attention kernel"
UNTESTED = "the indexer of the sparse attention was not tested"
NOT_RECORDED = f"{UNTESTED}, as the reference has no long prompts; add them with --trtllm-record"
_PROMPTS = 4
# At this multiple of the indexer's budget, it drops a third of the tokens.
_LENGTH_OVER_BUDGET = 1.5


def long_requests(shape: ModelShape, sampling: SamplingConfig) -> list[Request]:
    """Return requests whose prompts exceed the indexer's budget, or none if no prompt can."""
    budget = shape.indexer_budget
    if not budget:
        return []
    length = round(_LENGTH_OVER_BUDGET * budget)
    if shape.max_positions:
        length = min(length, shape.max_positions - sampling.max_new_tokens)
    if length <= budget:
        return []
    # Each word has at least one token, so every text is cut to exactly `length` tokens.
    words = filler_text().split()
    texts = (" ".join(islice(random_spans(words, f"{STAGE} {n}"), length)) for n in range(_PROMPTS))
    return [Request(text, sampling, max_prompt_tokens=length) for text in texts]
