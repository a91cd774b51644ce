"""Restoring the prompts of a request log to a reference, which stores only their digests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..core.errors import Regression
from ..core.generation import Request
from ..core.llm import LLM
from ..core.verdict import NOTICE, Finding
from ..store.references import Key, Reference
from ..store.sealed_rows import prompt_digest
from .prompted import name_of
from .task import Task

_PLAIN_REFERENCE = Finding(
    "this reference was recorded by an earlier release, so it and its baselines contain the logged "
    "prompts and the model's answers; delete them, also from version control, and then run with "
    "--trtllm-record, and --trtllm-accept if there were baselines",
    kind=NOTICE,
)


def with_prompts(reference: Reference, key: Key, task: Task, llm: LLM) -> Reference:
    """Return the reference with each row's prompt ids, tokenised again from the task's requests.

    A reference that lacks no prompt is returned as it is. Raise a Regression if a prompt no longer
    gives the ids that it gave when it was recorded.
    """
    if not any("prompt_digest" in row and "prompt" not in row for row in reference.rows):
        return reference
    rows = list(reference.rows)
    for index, request in enumerate(task.planned(reference)):
        if "prompt_digest" not in rows[index]:
            continue
        token_ids = _ids_matching_digest(llm, request, key.secret, rows[index]["prompt_digest"])
        if token_ids is None:
            raise Regression(
                f"{name_of(index, request)} is tokenised differently than when its reference was "
                "recorded, although the prompt and the tokenizer's files are the same. Compare the "
                "versions of transformers and tokenizers with those in the reference's provenance"
            )
        rows[index] = {**rows[index], "prompt": list(token_ids)}
    return replace(reference, rows=rows)


def _ids_matching_digest(
    llm: LLM, request: Request, secret: str, expected_digest: str
) -> Sequence[int] | None:
    """Return the request's prompt ids that have the recorded digest, or None if none have it.

    Our own tokenizer is tried first, and then the engine's, by generating one token.
    """
    token_ids = llm.prompt_ids(request)
    if prompt_digest(secret, token_ids) != expected_digest:
        # A server has a tokenizer of its own, which may be right where ours is not. It is asked
        # second because a request leaves its prompt in the prefix cache.
        one_token = replace(request.sampling, max_new_tokens=1)
        token_ids = llm.generate([replace(request, sampling=one_token)])[0].prompt_token_ids
    return token_ids if prompt_digest(secret, token_ids) == expected_digest else None


def notices(reference: Reference, task: Task) -> list[Finding]:
    """Return a notice if the task's prompts come from a log and its reference is not encrypted."""
    is_plain = any("ids" in row and "sealed" not in row for row in reference.rows)
    return [_PLAIN_REFERENCE] if task.request_log and is_plain else []
