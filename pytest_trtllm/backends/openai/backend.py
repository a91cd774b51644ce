"""The `openai` backend: finds out what a server can do, and sends it requests."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from ...core.chat import ChatReply, ChatRequest, ReplyScript
from ...core.deployment import Deployment
from ...core.errors import ConfigError, EngineError, Unsupported
from ...core.generation import Beam, GenerationOutput, Request, is_token_ids
from .. import chat_template
from ..base import Backend
from ..tokenizer import read_tokenizer_file
from . import discovery
from .client import Client, Refused
from .dialect import Input, chat_body
from .options import ServerOptions
from .process import ServerProcess, filled_command, free_port

T = TypeVar("T")

# The most tokens that a reasoning model may spend on one of the chat suite's short questions.
_MAX_THOUGHT_TOKENS = 4096


class OpenAIBackend(Backend):
    """A model behind an HTTP server, which either runs already or is started from a command.

    Importing transformers takes longer than a drift check does. So its tokenizer is loaded only
    for a request whose ids are not known, or for a text that must be exact.
    """

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self._options = options = ServerOptions.of(self.spec)
        if self.spec.dtype == "auto" and not deployment.shape.dtype:
            raise ConfigError(
                f"the config.json of {self.spec.model} names no dtype, and a server cannot be "
                "asked; set dtype (--trtllm-dtype) to what the server computes in"
            )
        port = 0 if self.spec.url else free_port()
        url = self.spec.url or f"http://127.0.0.1:{port}"
        self._client = client = Client(url, options.api_key(), options.timeout)
        self._server: ServerProcess | None = None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            if self.spec.server:
                self._server = ServerProcess(filled_command(deployment, port), client.redact)
                self._server.wait_until(
                    partial(discovery.is_ready, client), options.startup_timeout
                )
            with self._explaining_errors():
                card = discovery.model_card(client, options.served_model)
                self._dialect = discovery.dialect_class(card, deployment)(client, card, self)
                discovery.verify_declaration(deployment, self._dialect)
                self.info = discovery.probe_server(deployment, self._dialect, options)
            on_failure.pop_all()

    def close(self) -> None:
        """Stop the server if we started it. Otherwise, unload any adapters that we loaded."""
        if self._server:
            self._server.stop()
        elif hasattr(self, "_dialect"):
            self._dialect.close()

    @cached_property
    def _tokenizer_file(self) -> Any:
        """Return the tokenizer in tokenizer.json, or None if that is missing or unreadable."""
        try:
            return read_tokenizer_file(self.deployment.tokenizer_dir)
        except Exception:  # `tokenizers` raises the base class itself.
            return None

    def prompt_ids(self, request: Request) -> tuple[int, ...]:
        """Return the token ids of a request's prompt, from the request itself if it has them."""
        if is_token_ids(request.prompt):
            return request.truncated(request.prompt)
        return tuple(request.known_ids) or super().prompt_ids(request)

    def encode_filler(self, text: str) -> Sequence[int]:
        """Return the text's token ids by tokenizer.json, or else by transformers."""
        tokenizer = self._tokenizer_file
        return tokenizer.encode(text).ids if tokenizer else super().encode_filler(text)

    def token_texts(self, token_ids: Iterable[int]) -> Mapping[int, str]:
        """Return each token's text for messages, by tokenizer.json or else by transformers."""
        if not (tokenizer := self._tokenizer_file):
            return super().token_texts(token_ids)
        return {
            token: tokenizer.decode([token], skip_special_tokens=False) or f"#{token}"
            for token in set(token_ids)
        }

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        """Send the requests to the server concurrently, and return their outputs in order."""
        calls = []
        for request in requests:
            # Prompts are encoded here, because a tokenizer cannot encode in several threads.
            ids = self.prompt_ids(request)
            calls.append(partial(self._complete, request, self._prompt_to_send(request, ids), ids))
        self._serve_adapters(requests)
        if len(calls) == 1:
            return self._run_concurrently([partial(self._dialect.send_alone, calls[0])])
        return self._run_concurrently(calls)

    def chat(self, requests: Sequence[ChatRequest]) -> list[ChatReply | None]:
        """Send the requests to the server's chat route concurrently, and return replies in order.

        The reply is None for an optional request that the model's chat template cannot render.
        """
        calls = {}
        for index, asked in enumerate(requests):
            try:
                prompts = chat_template.acceptable_prompts(self.tokenizer, asked)
                script = chat_template.reply_script(self.tokenizer, asked, self.info.end_ids)
            except ConfigError:
                if not asked.optional:
                    raise
            else:
                calls[index] = partial(self._send_chat, asked, script, prompts)
        for index in calls:
            request = requests[index].request
            self._check_features(replace(request, stream=False))
            self._check_length(index, request)
        self._serve_adapters([asked.request for asked in requests])
        replies = dict(zip(calls, self._run_concurrently(list(calls.values())), strict=True))
        return [replies.get(index) for index in range(len(requests))]

    def _send_chat(
        self, asked: ChatRequest, script: ReplyScript, prompts: Sequence[Sequence[int]]
    ) -> ChatReply:
        """Send one chat request, steered to `script`, and return the reply or the refusal.

        `prompts` are the token ids that a correct server may render. The one that best matches the
        server's becomes the reply's expected prompt.
        """
        body = self._dialect.model_fields(asked.request) | chat_body(asked)
        thought_tokens = self._thought_tokens(asked, script, max(map(len, prompts)))
        body["max_tokens"] += thought_tokens
        try:
            reply = self._dialect.chat(body, script)
        except Refused as error:
            return ChatReply(script=script, refusal=self._client.redact(str(error)))
        return replace(
            reply,
            wanted=_matching_prompt(reply, prompts),
            raw=self._raw_text(reply, script),
            thought_tokens=thought_tokens,
        )

    def _raw_text(self, reply: ChatReply, script: ReplyScript) -> str | None:
        """Return what the model generated before any parser, or None if the server hides that.

        Special tokens are removed unless the script's markup has them, as servers do.
        """
        raw = self.decode(reply.token_ids, special=True) if reply.token_ids else reply.raw
        hidden = [
            re.escape(token.content)
            for token in self.tokenizer.raw.added_tokens_decoder.values()
            if token.special and token.content not in script.text
        ]
        return re.sub("|".join(hidden), "", raw) if raw and hidden else raw

    def _thought_tokens(self, asked: ChatRequest, script: ReplyScript, prompt_length: int) -> int:
        """Return how many tokens to add to a chat request's limit, for the model's reasoning.

        This is 0 except for the suite's own requests with a grammar, on a server that lets the
        model reason freely before the grammar applies. It never exceeds the context window.
        """
        has_grammar = script.answer or asked.response_format
        if not (asked.optional and has_grammar and script.closing and self._dialect.defers_grammar):
            return 0
        window = self.info.max_seq_len or self.deployment.shape.max_positions
        if not window:
            return _MAX_THOUGHT_TOKENS
        room = window - prompt_length - asked.request.sampling.max_new_tokens - 1
        return max(0, min(_MAX_THOUGHT_TOKENS, room))

    def _serve_adapters(self, requests: Sequence[Request]) -> None:
        """Make each LoRA adapter that the requests use available on the server."""
        adapters = dict.fromkeys(request.adapter for request in requests if request.adapter)
        with self._explaining_errors():
            for adapter in adapters:
                self._dialect.adapter_fields[adapter] = self._dialect.serve(adapter)

    def _run_concurrently(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Run the calls in threads, up to the concurrency limit, and return results in order.

        The first failure cancels the calls that have not started, and is raised.
        """
        threads = ThreadPoolExecutor(self._options.concurrency or self.info.max_batch_size)
        futures = [threads.submit(call) for call in calls]
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        errors = (future.exception() for future in futures if future in done)
        failure = next(filter(None, errors), None)
        # The worker outlives these two errors, so we wait for the calls in flight. Any other
        # failure ends the worker, and those calls might each take until their deadline.
        threads.shutdown(wait=isinstance(failure, ConfigError | Unsupported), cancel_futures=True)
        with self._explaining_errors():
            if failure:
                raise failure
        return [future.result() for future in futures]

    def _prompt_to_send(self, request: Request, ids: Sequence[int]) -> Input:
        """Return the prompt for the server: the request's text, or else its `ids` and its prefix.

        Text is sent as text, to put the server's tokenizer under test, unless we truncate or
        extend it. Raise Unsupported if ids are needed and the server takes none.
        """
        if request.images:
            return self._dialect.prompt_with_images(request, ids)
        may_be_truncated = request.max_prompt_tokens == len(ids)
        as_text = not (request.prefix or may_be_truncated or self._dialect.needs_ids_for(request))
        if isinstance(request.prompt, str) and as_text:
            return request.prompt
        if not self._dialect.takes_ids:
            raise Unsupported(
                f"{self._client.url} takes no token ids, which chat messages and cut prompts "
                "need too; give plain text"
            )
        return (*ids, *request.prefix)

    def _complete(self, request: Request, prompt: Input, ids: Sequence[int]) -> GenerationOutput:
        """Send one completion request with `prompt`, and return the reply as an output.

        `ids` is our own encoding of the prompt. Raise EngineError if the server counts another
        number of prompt tokens than we would report.
        """
        reply = self._dialect.complete(request, prompt)
        if (isinstance(prompt, str) or request.images) and reply.prompt_ids is not None:
            ids = reply.prompt_ids
        expected_length = len(ids) + len(request.prefix)
        if reply.prompt_length and reply.prompt_length != expected_length:
            raise EngineError(
                f"the server read {reply.prompt_length} tokens of a prompt that has "
                f"{expected_length}: {request.origin or repr(request.prompt):.80}. Check its "
                "tokenizer, special tokens and input limit"
            )
        steps = () if request.output.logprobs is None else reply.logprobs
        chosen_logprobs = [
            step[token]
            for token, step in zip(reply.token_ids, steps, strict=False)
            if token in step
        ]
        beam = Beam(
            text=reply.text,
            token_ids=reply.token_ids,
            finish_reason=reply.finish_reason,
            logprobs=steps,
            cumulative_logprob=sum(chosen_logprobs) if chosen_logprobs else None,
            chunks=[chunk for chunk in reply.chunks if chunk] if request.stream else (),
            segments=reply.segments,
        )
        reports_cache_hits = "cached_tokens" in self.info.features
        return GenerationOutput(
            prompt_token_ids=ids,
            beams=[beam],
            prompt_logprobs=reply.prompt_logprobs,
            context_logits=reply.context_logits,
            cached_tokens=(reply.cached_tokens or 0) if reports_cache_hits else None,
            steps=reply.steps,
        )

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Re-raise a failure in the block as an EngineError with its cause and without the API key.

        The cause may be that our server process died, or that a reply had an unexpected form.
        """
        try:
            yield
        except ConfigError:
            raise
        except EngineError as error:
            if self._server:
                self._server.check_alive()
            raise EngineError(self._client.redact(str(error))) from None
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise EngineError(
                f"{self._client.url} sent a reply of an unexpected form "
                f"({type(error).__name__}: {self._client.redact(str(error)):.200}); check that "
                f"it serves the {self.deployment.model_kind or 'completions'} API"
            ) from None


def _matching_prompt(reply: ChatReply, prompts: Sequence[Sequence[int]]) -> Sequence[int]:
    """Return the candidate prompt that the server rendered, or the first one if none matches.

    Prompts are matched by their token ids if the reply has those, and otherwise by their length.
    """
    server_length = reply.usage.get("prompt_tokens")
    for prompt in prompts:
        matches = prompt == [*reply.read] if reply.read else len(prompt) == server_length
        if matches:
            return prompt
    return prompts[0]
