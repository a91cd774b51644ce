"""What every backend does alike: refuse what it cannot honour, and check what comes back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..core.chat import ChatReply, ChatRequest
from ..core.deployment import Deployment
from ..core.errors import ConfigError, EngineError, Unsupported
from ..core.generation import Beam, GenerationOutput, Prompt, Request
from ..core.llm import EngineInfo, as_requests, features_used
from ..core.sampling import OutputConfig, SamplingConfig
from .tokenizer import Tokenizer


class Backend(ABC):
    """A subclass loads in `__init__`, sets `info` and implements `run`."""

    info: EngineInfo

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.spec = deployment.spec

    @classmethod
    def recipe(cls, deployment: Deployment) -> Mapping[str, Any] | None:
        """Everything besides the weights that decides what `build` writes; None to build nothing.

        That is each build option, the builder's version and the GPU architecture.
        """
        return None

    @classmethod
    def build(cls, deployment: Deployment, folder: str) -> None:
        """Fill the empty `folder`, which comes back as `deployment.engine_dir`."""
        raise Unsupported(f"the {deployment.spec.backend} backend builds nothing")

    @abstractmethod
    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        """Generate, for requests that use only `info.features`. Outputs leave the input out."""

    def chat(self, requests: Sequence[ChatRequest]) -> Sequence[ChatReply | None]:
        raise Unsupported(f"the {self.info.backend} backend has no chat route; use a server")

    def close(self) -> None:  # noqa: B027 - optional, as the process ends soon after
        """Stop what the backend started."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.deployment.tokenizer_dir, self.spec.trust_remote_code)

    def encode(self, prompt: Prompt) -> Sequence[int]:
        return self.tokenizer.encode(prompt)

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(token_ids, special)

    def token_texts(self, token_ids: Iterable[int]) -> Mapping[int, str]:
        return {token: self.decode([token], True) or f"#{token}" for token in set(token_ids)}

    def prompt_ids(self, request: Request) -> tuple[int, ...]:
        return self.tokenizer.prompt_ids(request)

    def generate(
        self,
        prompts: Sequence[Prompt | Request],
        sampling: SamplingConfig | None = None,
        output: OutputConfig | None = None,
    ) -> list[GenerationOutput]:
        requests = as_requests(prompts, sampling, output)
        for index, request in enumerate(requests):
            self._check_features(request)
            self._check_length(index, request)
        outputs = self.run(requests) if requests else []
        if len(outputs) != len(requests):
            raise EngineError(f"{len(requests)} requests got {len(outputs)} outputs")
        for index, (request, result) in enumerate(zip(requests, outputs, strict=True)):
            if fault := self._misalignment(request, result):
                raise EngineError(f"the output of request {index} is misaligned: {fault}")
        return [self._with_input(*pair) for pair in zip(requests, outputs, strict=True)]

    def _check_features(self, request: Request) -> None:
        info = self.info
        lacking = sorted(features_used(request) - set(info.features))
        if (request.output.logprobs or 0) > info.max_logprobs and "logprobs" not in lacking:
            lacking.append(f"logprobs={request.output.logprobs} (at most {info.max_logprobs})")
        if lacking:
            raise Unsupported(
                f"the {info.backend} backend cannot honour {', '.join(lacking)} with these "
                f"options. {''.join(f'{note}. ' for note in info.notes)}Leave it out of the "
                "request, or use another configuration"
            )

    def _check_length(self, index: int, request: Request) -> None:
        """Engines cut a long request short without a word, which would test something else."""
        ids, shape = self.prompt_ids(request), self.deployment.shape
        if not ids or max((*ids, *request.prefix, *request.forced)) >= shape.vocab_size:
            raise ConfigError(
                f"request {index} has no tokens, or one beyond the model's vocabulary of "
                f"{shape.vocab_size}; use prompts made for this model"
            )
        total = len(request.prefix) + request.sampling.max_new_tokens
        total = max(total, len(ids)) if shape.encoder_decoder else total + len(ids)
        if self.info.max_seq_len and total > self.info.max_seq_len:
            raise ConfigError(
                f"request {index} needs {total} positions, but the engine has "
                f"{self.info.max_seq_len}; shorten it or raise max_seq_len"
            )

    def _misalignment(self, request: Request, output: GenerationOutput) -> str | None:
        read = len(output.prompt_token_ids) + len(request.prefix)
        wanted = request.output
        if len(output.beams) != request.sampling.beam_width:
            return f"{len(output.beams)} beams for a width of {request.sampling.beam_width}"
        if wanted.context_logits and len(output.context_logits or ()) != read:
            return f"{len(output.context_logits or ())} rows of context logits for {read} tokens"
        if wanted.prompt_logprobs is not None:
            scored = (*output.prompt_token_ids, *request.prefix)[1:]
            if fault := _unscored(scored, output.prompt_logprobs):
                return f"prompt logprobs: {fault}"
        return next(filter(None, (self._beam_fault(wanted, beam) for beam in output.beams)), None)

    @staticmethod
    def _beam_fault(wanted: OutputConfig, beam: Beam) -> str | None:
        tokens, steps = beam.token_ids, beam.logprobs
        if wanted.generation_logits and len(beam.generation_logits or ()) != len(tokens):
            return f"{len(beam.generation_logits or ())} rows of logits for {len(tokens)} tokens"
        if wanted.logprobs is None:
            return None
        if beam.finish_reason == "stop" and len(steps) == len(tokens) and steps and not steps[-1]:
            tokens, steps = tokens[:-1], steps[:-1]
        fault = _unscored(tokens, steps)
        return fault and f"logprobs: {fault}"

    def _with_input(self, request: Request, output: GenerationOutput) -> GenerationOutput:
        if request.output.exclude_input_from_output:
            return output
        read = () if self.deployment.shape.encoder_decoder else output.prompt_token_ids
        given = (*read, *request.prefix)
        beams = [
            replace(beam, text=self.decode(given) + beam.text, token_ids=(*given, *beam.token_ids))
            for beam in output.beams
        ]
        return replace(output, beams=beams)


def _unscored(tokens: Sequence[int], steps: Sequence[Mapping[int, float]]) -> str | None:
    if len(steps) != len(tokens):
        return f"{len(steps)} entries for {len(tokens)} tokens"
    for position, (token, step) in enumerate(zip(tokens, steps, strict=True)):
        if token not in step:
            return f"entry {position} lacks its own token, {token}"
    return None
