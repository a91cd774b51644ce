"""Check that the engine tokenises each prompt as the reference did.

`drift` sends the reference's token ids, so that its verdict is about the model's arithmetic. An
engine whose tokenizer is broken would pass it, and then misread every prompt in production.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..core.capabilities import Capabilities
from ..core.errors import ConfigError
from ..core.generation import Request, is_chat, is_token_ids
from ..core.llm import LLM
from ..core.sampling import OutputConfig, SamplingConfig
from ..core.verdict import HARD_FAILURE, Finding
from ..store.references import Reference
from ..tasks.drift.prompts import Drift
from ..tasks.prompted import name_of
from ..tasks.task import Task, common_length
from ..tasks.text.task import describe_misread_prompt

RULE = "tokenization"
_NEXT_STEP = (
    "No baseline can excuse this. Compare the engine's tokenizer files, its special tokens and its "
    "version of transformers with the model's."
)


def tokenization_faults(llm: LLM, task: Task, reference: Reference) -> list[Finding]:
    """Return a hard failure if the engine tokenises a drift task's prompts unlike the reference.

    It sends them as text. Call it after the task has measured, as they fill the engine's prefix
    cache.
    """
    if not isinstance(task, Drift):
        return []
    sent = task.indices_sent(llm.info, reference)
    indices = [index for index in sent if _engine_tokenizes(llm, task.requests[index])]
    if not indices:
        return []
    expected_ids = [list(reference.rows[index]["prompt"]) for index in indices]
    requests = [
        _prefill_only(task.requests[index], ids)
        for index, ids in zip(indices, expected_ids, strict=True)
    ]
    read_ids = _ids_read(llm, requests, expected_ids)
    misreadings = {
        index: read
        for index, read, expected in zip(indices, read_ids, expected_ids, strict=True)
        if read != expected
    }
    if not misreadings:
        return []
    first = min(misreadings)
    request, expected = task.requests[first], reference.rows[first]["prompt"]
    summary = (
        f"the engine tokenises {len(misreadings)} of {len(indices)} prompts differently from the "
        "reference"
    )
    example = f"{name_of(first, request)} {_difference(llm, request, expected, misreadings[first])}"
    return [Finding(summary, [example, _NEXT_STEP], HARD_FAILURE, RULE)]


def _ids_read(
    llm: LLM, requests: Sequence[Request], expected_ids: Sequence[list[int]]
) -> list[list[int]]:
    """Send the requests, and return the token ids that the engine made of each one's prompt.

    If the engine refuses them and its tokenizer's ids are not the `expected_ids`, those ids are
    returned.
    """
    try:
        return [list(output.prompt_token_ids) for output in llm.generate(requests)]
    except ConfigError:
        # A prompt is refused if a broken tokenizer makes no tokens of it, or too many. A server's
        # worker goes by the reference's ids, so its refusal proves nothing.
        if Capabilities.of(llm.deployment.spec).is_server:
            raise
        worker_ids = [list(llm.prompt_ids(request)) for request in requests]
        if worker_ids == expected_ids:
            raise
        return worker_ids


def _engine_tokenizes(llm: LLM, request: Request) -> bool:
    """Return whether this request would test the engine's own tokenizer, and is worth sending."""
    # A prompt with audio has just been sent as text, and is a few special tokens.
    if request.audio:
        return False
    # Adapters do not change the tokenizer, and loading one again would only cost time.
    if is_token_ids(request.prompt) or request.adapter:
        return False
    # A prompt that we cut reaches the engine as our own token ids.
    if request.max_prompt_tokens:
        return False
    # With images, the engine's processor decides how many tokens each of them takes.
    if request.images:
        return True
    # For a server we render and tokenise a chat ourselves. The `chat` suite tests its own route.
    return not (is_chat(request.prompt) and Capabilities.of(llm.deployment.spec).is_server)


def _prefill_only(request: Request, ids: Sequence[int]) -> Request:
    """Return the request, whose prompt has these `ids`, changed to generate a single token."""
    one_token = SamplingConfig(max_new_tokens=1)
    return replace(
        request, sampling=one_token, output=OutputConfig(), needs_text=False, known_ids=ids
    )


def _difference(llm: LLM, request: Request, expected: Sequence[int], read: Sequence[int]) -> str:
    """Return a phrase that says where the ids that were `read` depart from the `expected` ones."""
    if request.origin or request.images:
        # Reports must not quote a logged prompt, not even as token ids. An image's are all alike.
        return (
            f"was read as {len(read)} tokens where the model has {len(expected)}, and differs "
            f"from position {common_length(expected, read)}"
        )
    return str(describe_misread_prompt(expected, read, llm.token_texts([*expected, *read])))
