"""Prompt logprobs from trtllm-serve, which has none but can send each prompt token's logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core import input_limits
from ...core.errors import Unsupported
from ...core.generation import Request
from ..tensorrt_llm import results
from .dialect import Completion

FEATURES = frozenset({"context_logits", "prompt_logprobs"})
HOW_TO_ENABLE = (
    "kv_cache_config.enable_block_reuse: false in --extra_llm_api_options, and no "
    "num_postprocess_workers"
)
# A float32 is written with up to 17 digits, a sign, a point and a comma. The rest is room for a
# padded vocabulary.
_BYTES_PER_LOGIT = 24


def are_wanted(request: Request) -> bool:
    """Return whether the request asks for its prompt's logits or logprobs."""
    return request.output.context_logits or request.output.prompt_logprobs is not None


def longest_prompt(vocab_size: int) -> int:
    """Return the most tokens whose logits, as JSON, fit within the limits on a server's reply."""
    logits = min(input_limits.VALUES, input_limits.REPLY_BYTES // _BYTES_PER_LOGIT)
    return logits // vocab_size


def check_request(request: Request, length: int, vocab_size: int) -> None:
    """Raise Unsupported if the logits of this request, of `length` tokens, could not come back."""
    if request.stream:
        raise Unsupported("trtllm-serve does not stream a prompt's logits; leave out stream")
    if length > (limit := longest_prompt(vocab_size)):
        raise Unsupported(
            f"trtllm-serve sends a prompt's logprobs as {vocab_size:,} logits a token, so only "
            f"prompts of up to {limit} tokens can be scored, and one has {length}. Shorten them "
            f"(for perplexity, set max_prompt_tokens: {limit}), or use the tensorrt-llm backend"
        )


def add_to(
    result: Completion, rows: Any, request: Request, ids: Sequence[int], vocab_size: int
) -> None:
    """Fill in what the request wants of its prompt, from the `rows` of logits in the reply.

    `ids` is the prompt. Raise Unsupported unless each of its tokens has a row, as the rows of a
    cached prefix are left out and the others would be paired with the wrong tokens.
    """
    import torch

    matrix = results.logits_matrix(torch.tensor(rows), vocab_size) if rows else ()
    if len(matrix) != len(ids):
        raise Unsupported(
            f"trtllm-serve sent the logits of {len(matrix)} of a prompt's {len(ids)} tokens; "
            f"start it with {HOW_TO_ENABLE}"
        )
    if (k := request.output.prompt_logprobs) is not None:
        result.prompt_logprobs = results.logprobs_from_logits(matrix, ids[1:], k)
    if request.output.context_logits:
        result.context_logits = results.as_logits(matrix)
