"""A model behind a server: find out what the server can do, and send it requests."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

from ...core import validation as check
from ...core.chat import ChatReply, ChatRequest, Script
from ...core.deployment import Deployment
from ...core.errors import ConfigError, EngineError, Unsupported
from ...core.frozen import FrozenMap, changed_fields
from ...core.generation import Beam, GenerationOutput, Request
from ...core.llm import EngineInfo
from ...core.spec import LIMITS, section
from .. import chat_template
from ..base import Backend
from .client import Client, NotFound, Refused
from .configuration import contradictions, precision_of
from .dialect import Dialect, Input, chat_body
from .llama_cpp import LlamaCpp
from .options import ServerOptions
from .process import ServerProcess, filled_command, free_port
from .sglang import SGLang
from .trtllm import TrtllmServe
from .vllm import VLLM

# By the owner that a server names for its models.
_DIALECTS = {"tensorrt_llm": TrtllmServe, "vllm": VLLM, "sglang": SGLang, "llamacpp": LlamaCpp}
_DECLARED = ("flow", "device", "tp", "pp", "ep", *LIMITS)
_CONCURRENCY = 64
# What a reasoning model may spend on one of the chat suite's short questions.
_THOUGHT_TOKENS = 4096
_UNKNOWN_BLOCK = (
    "the server does not tell the size of its cache blocks; state it in the option "
    "kv_cache_config.tokens_per_block"
)


class OpenAIBackend(Backend):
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
        self._client = Client(url, options.api_key(), options.timeout)
        self._server: ServerProcess | None = None
        with contextlib.ExitStack() as unless_loaded:
            unless_loaded.callback(self.close)
            if self.spec.server:
                self._server = ServerProcess(filled_command(deployment, port), self._client.redact)
                self._server.wait_until(self._is_ready, options.startup_timeout)
            with self._explained():
                card = self._model_card()
                kind = _DIALECTS.get(card.get("owned_by", ""), Dialect)
                self._dialect = kind(self._client, card, self)
                self._verify_declaration()
                self.info = self._describe()
            unless_loaded.pop_all()

    def close(self) -> None:
        if self._server:
            self._server.stop()
        elif hasattr(self, "_dialect"):
            self._dialect.close()

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        # Here, as a tokenizer cannot encode in several threads.
        ids = [self.prompt_ids(request) for request in requests]
        inputs = [self._input(*pair) for pair in zip(requests, ids, strict=True)]
        self._serve_adapters(requests)
        return self._together(self._output, list(zip(requests, inputs, ids, strict=True)))

    def chat(self, requests: Sequence[ChatRequest]) -> list[ChatReply | None]:
        jobs = {}
        for index, asked in enumerate(requests):
            with contextlib.suppress(*[ConfigError] * asked.optional):
                prompts = chat_template.prompts(self.tokenizer, asked)
                script = chat_template.script(self.tokenizer, asked, self.info.end_ids)
                jobs[index] = asked, script, prompts
        for index, (asked, *_) in jobs.items():
            self._check_features(replace(asked.request, stream=False))
            self._check_length(index, asked.request)
        self._serve_adapters([asked.request for asked in requests])
        replies = dict(zip(jobs, self._together(self._reply, list(jobs.values())), strict=True))
        return [replies.get(index) for index in range(len(requests))]

    def _reply(self, asked: ChatRequest, script: Script, prompts: Sequence[Any]) -> ChatReply:
        body = self._dialect.model(asked.request) | chat_body(asked)
        thought_tokens = self._thought_tokens(asked, script, max(map(len, prompts)))
        body["max_tokens"] += thought_tokens
        try:
            reply = self._dialect.chat(body, script)
        except Refused as error:
            return ChatReply(script=script, refusal=self._client.redact(str(error)))
        count = reply.usage.get("prompt_tokens")
        right = (p for p in prompts if (p == [*reply.read] if reply.read else len(p) == count))
        raw = self.decode(reply.token_ids, special=True) if reply.token_ids else reply.raw
        # Servers leave special tokens out of the text, but for those of the markup.
        special = (t.content for t in self.tokenizer.raw.added_tokens_decoder.values() if t.special)
        if hidden := [re.escape(token) for token in special if token not in script.text]:
            raw = raw and re.sub("|".join(hidden), "", raw)
        wanted = next(right, prompts[0])
        return replace(reply, wanted=wanted, raw=raw, thought_tokens=thought_tokens)

    def _thought_tokens(self, asked: ChatRequest, script: Script, prompt_length: int) -> int:
        """Return the extra tokens that one of our requests needs before its grammar applies."""
        has_grammar = script.answer or asked.response_format
        if not (asked.optional and has_grammar and script.closing and self._dialect.defers_grammar):
            return 0
        window = self.info.max_seq_len or self.deployment.shape.max_positions
        if not window:
            return _THOUGHT_TOKENS
        room = window - prompt_length - asked.request.sampling.max_new_tokens - 1
        return max(0, min(_THOUGHT_TOKENS, room))

    def _serve_adapters(self, requests: Sequence[Request]) -> None:
        with self._explained():
            for adapter in dict.fromkeys(filter(None, (one.adapter for one in requests))):
                self._dialect.adapters[adapter] = self._dialect.serve(adapter)

    def _together(self, ask: Callable[..., Any], jobs: Sequence[Sequence[Any]]) -> list[Any]:
        threads = ThreadPoolExecutor(self._options.concurrency or self.info.max_batch_size)
        outputs = [threads.submit(ask, *job) for job in jobs]
        done, _ = wait(outputs, return_when=FIRST_EXCEPTION)
        failure = next(filter(None, (one.exception() for one in outputs if one in done)), None)
        # Any other failure ends the worker, and the rest might each take until their deadline.
        threads.shutdown(wait=isinstance(failure, ConfigError | Unsupported), cancel_futures=True)
        with self._explained():
            if failure:
                raise failure
        return [output.result() for output in outputs]

    def _is_ready(self) -> bool:
        try:
            return self._client.answers("/v1/models")
        except NotFound:
            pass
        try:
            return self._client.answers("/health")
        except NotFound:
            raise
        except Refused:
            # A disaggregated trtllm-serve answers with an error until its workers have joined.
            return False

    def _unlisted_card(self) -> Mapping[str, Any]:
        """Return a card for a server without /v1/models, such as `trtllm-serve disaggregated`."""
        if self._options.served_model is None:
            raise ConfigError(
                f"{self._client.url} has no /v1/models. Check the url; if it is right, set the "
                "option served_model to the model's name on that server"
            )
        card = {"id": self._options.served_model}
        # The cluster's description is an empty object unless workers join by themselves.
        if self._client.facts("/version") and self._client.optional("/cluster_info"):
            card["owned_by"] = "tensorrt_llm"
        return card

    def _model_card(self) -> Mapping[str, Any]:
        try:
            cards = {card["id"]: card for card in self._client.get("/v1/models")["data"]}
        except NotFound:
            return self._unlisted_card()
        name = self._options.served_model
        # vLLM lists adapters too.
        bases = [key for key, card in cards.items() if not card.get("parent")]
        if name is None and len(bases) == 1:
            [name] = bases
        if name not in cards:
            problem = f"has no model {name!r}" if name else f"has {len(cards)} models"
            hint = self._client.redact(check.suggestion(name, cards))
            raise ConfigError(f"{self._client.url} {problem}; set the option served_model. {hint}")
        return cards[name]

    def _verify_declaration(self) -> None:
        """Refuse a spec that the server contradicts, as its verdict would be for another engine."""
        if problems := contradictions(self.deployment, self._dialect.report):
            raise ConfigError(
                f"the {self._dialect.name} server at {self._client.url} does not run the declared "
                f"configuration: {self._client.redact('; '.join(problems))}. Declare what the "
                "server runs in the row or the marker, or start the server as declared"
            )

    def _describe(self) -> EngineInfo:
        dialect, spec, redact = self._dialect, self.spec, self._client.redact
        limits = {name: int(value) for name, value in dialect.limits.items() if value}
        for name in ("max_seq_len", "max_batch_size"):
            if declared := getattr(spec, name):
                if declared > limits.get(name, declared):
                    raise ConfigError(
                        f"{name} is {declared}, but the server has {limits[name]}; "
                        "lower it, or start the server with more"
                    )
                limits[name] = declared
        stated = section(spec, "kv_cache_config").get("tokens_per_block")
        block = limits.get("tokens_per_block", stated)
        if stated not in (None, block):
            raise ConfigError(
                f"kv_cache_config.tokens_per_block is {stated}, but the server has {block}; "
                "correct it, or start the server with that size"
            )
        known = bool(block) or not dialect.paged
        dialect.probe(limits.get("max_seq_len"), block or 0)
        if spec.lora and "adapter" not in dialect.features:
            flag = dialect.flags.get("adapter")
            step = f"start it with {flag}, or leave lora out" if flag else "leave it out"
            raise Unsupported(f"this {dialect.name} server cannot be given lora; {step}")
        # No batch is larger than what we have in flight.
        flying = self._options.concurrency or limits.get("max_batch_size", _CONCURRENCY)
        settings = {name: v for name, v in changed_fields(spec).items() if name in _DECLARED}
        settings |= {"server": dialect.name, "served_model": redact(dialect.card["id"])}
        if verified := sorted(dialect.report.keys() - {"checkpoint"}):
            settings["verified"] = ", ".join(verified)
        settings |= dialect.lora_settings() if spec.lora else {}
        return EngineInfo(
            backend="openai",
            device=f"{dialect.name} server" + (f" at {self._client.url}" if spec.url else ""),
            precision=precision_of(self.deployment, dialect.report),
            features=tuple(sorted(dialect.features)),
            max_logprobs=dialect.max_logprobs,
            end_ids=self.deployment.shape.end_ids,
            tokens_per_block=block or EngineInfo.tokens_per_block,
            block_size_known=known,
            max_batch_size=min(flying, limits.get("max_batch_size", flying)),
            max_seq_len=limits.get("max_seq_len"),
            kv_cache_tokens=limits.get("kv_cache_tokens"),
            versions=FrozenMap({dialect.name: redact(str(dialect.version))}),
            settings=FrozenMap(settings),
            notes=(*([] if known else [_UNKNOWN_BLOCK]), *dialect.notes),
            flags=FrozenMap(dialect.flags),
        )

    def _input(self, request: Request, ids: Sequence[int]) -> Input:
        """Text stays text, to put the server's tokenizer under test, unless we cut or extend it."""
        cut = request.max_prompt_tokens == len(ids)
        if isinstance(request.prompt, str) and not request.prefix and not cut:
            return request.prompt
        if not self._dialect.takes_ids:
            raise Unsupported(
                f"{self._client.url} takes no token ids, which chat messages and cut prompts "
                "need too; give plain text"
            )
        return (*ids, *request.prefix)

    def _output(self, request: Request, prompt: Input, ids: Sequence[int]) -> GenerationOutput:
        reply = self._dialect.complete(request, prompt)
        if isinstance(prompt, str) and reply.prompt_ids is not None:
            ids = reply.prompt_ids
        expected = len(ids) + len(request.prefix)
        # It does not show which tokens it read, but they were not those that we would report.
        if reply.prompt_length and reply.prompt_length != expected:
            raise EngineError(
                f"the server read {reply.prompt_length} tokens of a prompt that has {expected}: "
                f"{request.origin or repr(request.prompt):.80}. Check its tokenizer, special "
                "tokens and input limit"
            )
        steps = () if request.output.logprobs is None else reply.logprobs
        chosen = [step[t] for t, step in zip(reply.token_ids, steps, strict=False) if t in step]
        beam = Beam(
            text=reply.text,
            token_ids=reply.token_ids,
            finish_reason=reply.finish_reason,
            logprobs=steps,
            cumulative_logprob=sum(chosen) if chosen else None,
            chunks=[chunk for chunk in reply.chunks if chunk] if request.stream else (),
        )
        counts = "cached_tokens" in self.info.features
        return GenerationOutput(
            prompt_token_ids=ids,
            beams=[beam],
            prompt_logprobs=reply.prompt_logprobs,
            cached_tokens=reply.cached_tokens or 0 if counts else None,
            steps=reply.steps,
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Name a dead server or a malformed reply as the cause, without the API key."""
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
                "it serves the completions API"
            ) from None
