"""The base class of every backend. It refuses unsupported requests, and validates the outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..core.audio import check_clip
from ..core.backend_registry import takes_url
from ..core.chat import ChatReply, ChatRequest
from ..core.deployment import Deployment
from ..core.errors import ConfigError, EngineError, Unsupported
from ..core.generation import Beam, GenerationOutput, Prompt, Request, is_chat
from ..core.images import check_image
from ..core.llm import EngineInfo, as_requests, features_used
from ..core.pooling import PooledOutput, PoolingBatch, wrong_kind
from ..core.sampling import OutputConfig, SamplingConfig
from .tokenizer import Tokenizer


class Backend(ABC):
    """An engine inside a worker process, behind the `LLM` interface.

    A subclass loads its engine in `__init__`, sets `info` and implements `run`. The pool calls the
    public methods by name from pytest's process.
    """

    info: EngineInfo

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.spec = deployment.spec

    @classmethod
    def recipe(cls, deployment: Deployment) -> Mapping[str, Any] | None:
        """Return the cache key of what `build` would write, or None if nothing needs building.

        The key is everything besides the weights that decides the result: each build option, the
        builder's version and the GPU architecture. By default, nothing is built.
        """
        return None

    @classmethod
    def build(cls, deployment: Deployment, folder: str) -> None:
        """Build the engine into the empty `folder`, which comes back as `deployment.engine_dir`.

        This default raises Unsupported.
        """
        raise Unsupported(f"the {deployment.spec.backend} backend builds nothing")

    @abstractmethod
    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        """Run the requests on the engine, and return one output for each, in order.

        The requests use only `info.features`. An output's text and tokens leave the prompt out.
        """

    def chat(self, requests: Sequence[ChatRequest]) -> Sequence[ChatReply | None]:
        """Send the requests to a server's chat route. This default raises Unsupported."""
        raise Unsupported(f"the {self.info.backend} backend has no chat route; use a server")

    def pool(self, batch: PoolingBatch) -> Sequence[PooledOutput]:
        """Return an embedding or a score for each text. This default raises Unsupported."""
        raise wrong_kind(self.spec.name, None, batch.kind)

    def close(self) -> None:  # noqa: B027 - optional, as the process ends soon after
        """Stop whatever the backend started. By default, there is nothing to stop."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Return the deployment's Hugging Face tokenizer, which is loaded on first use."""
        deployment = self.deployment
        return Tokenizer(
            deployment.tokenizer_dir, self.spec.trust_remote_code, deployment.model_dir
        )

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """Return the token ids that the model should read for this prompt, special tokens too."""
        return self.tokenizer.encode(prompt)

    def encode_filler(self, text: str) -> Sequence[int]:
        """Return token ids for a text that only fills a prompt, so need not be split exactly."""
        return self.encode(text)

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        """Return the text of these token ids. Special tokens are left out unless `special`."""
        return self.tokenizer.decode(token_ids, special)

    def token_texts(self, token_ids: Iterable[int]) -> Mapping[int, str]:
        """Return the text of each token on its own, by id. A token with no text is "#<id>"."""
        return {token: self.decode([token], True) or f"#{token}" for token in set(token_ids)}

    def prompt_ids(self, request: Request) -> tuple[int, ...]:
        """Return the token ids of a request's prompt, after its chat template and truncation."""
        return self.tokenizer.prompt_ids(request)

    def generate(
        self,
        prompts: Sequence[Prompt | Request],
        sampling: SamplingConfig | None = None,
        output: OutputConfig | None = None,
    ) -> list[GenerationOutput]:
        """Validate the requests, run them on the engine, and return the validated outputs in order.

        Raise Unsupported or ConfigError, before anything runs, for a request that the engine cannot
        honour. Raise EngineError if an output's beams, logprobs or logits do not match its request.
        """
        requests = as_requests(prompts, sampling, output)
        for index, request in enumerate(requests):
            if request.images:
                self._check_images(index, request)
            self._check_features(request)
            if self.deployment.shape.takes_audio:
                self._check_audio(index, request)
            self._check_length(index, request)
        outputs = self.run(requests) if requests else []
        if len(outputs) != len(requests):
            raise EngineError(f"{len(requests)} requests got {len(outputs)} outputs")
        pairs = list(zip(requests, outputs, strict=True))
        for index, (request, result) in enumerate(pairs):
            if problem := self._misalignment(request, result):
                raise EngineError(f"the output of request {index} is misaligned: {problem}")
        return [self._with_input_if_asked(request, result) for request, result in pairs]

    def _check_features(self, request: Request) -> None:
        """Raise Unsupported if the request needs a feature or a top-k that the engine lacks."""
        info = self.info
        lacking = sorted(features_used(request) - set(info.features))
        if (request.output.logprobs or 0) > info.max_logprobs and "logprobs" not in lacking:
            lacking.append(f"logprobs={request.output.logprobs} (at most {info.max_logprobs})")
        if "adapter" in lacking and not self.spec.lora and not takes_url(self.spec.backend):
            raise Unsupported(
                "the request has a LoRA adapter, but the engine was loaded with no room for any. "
                "Add lora={} to the test's llm marker or llm_factory call, `lora: {}` to its row, "
                "or enable_lora=True to its LLM call"
            )
        if lacking:
            notes = "".join(f"{note}. " for note in info.notes)
            raise Unsupported(
                f"the {info.backend} backend cannot honour {', '.join(lacking)} with these "
                f"options. {notes}Leave it out of the request, or use another configuration"
            )

    def _check_images(self, index: int, request: Request) -> None:
        """Raise an error if the model takes no images, or one of the request's is unusable."""
        if not self.deployment.shape.takes_images:
            raise Unsupported(
                f"request {index} has images, but {self.spec.name} has no vision tower, or lacks "
                "its processor's files or a chat template for images; leave the images out"
            )
        for image in request.images:
            check_image(image)

    def _check_audio(self, index: int, request: Request) -> None:
        """Raise ConfigError unless a request to a speech model has one usable clip and no chat."""
        if len(request.audio) != 1 or is_chat(request.prompt):
            raise ConfigError(
                f"{self.spec.name} is a speech model, so request {index} needs one clip and no "
                'chat messages; write Request(audio="clip.wav"), or the key audio in a prompts file'
            )
        check_clip(request.audio[0])

    def _check_length(self, index: int, request: Request) -> None:
        """Raise ConfigError if the request is empty, too long, or has ids beyond the vocabulary.

        Engines silently truncate a long request, which would test something else. `index` only
        names the request in the message.
        """
        ids, shape = self.prompt_ids(request), self.deployment.shape
        if not ids or max((*ids, *request.prefix, *request.forced)) >= shape.vocab_size:
            raise ConfigError(
                f"request {index} has no tokens, or one beyond the model's vocabulary of "
                f"{shape.vocab_size}; use prompts made for this model"
            )
        after_prompt = len(request.prefix) + request.sampling.max_new_tokens
        # An encoder and its decoder each have their own positions.
        is_apart = shape.encoder_decoder and not shape.takes_audio
        total = max(after_prompt, len(ids)) if is_apart else after_prompt + len(ids)
        if self.info.max_seq_len and total > self.info.max_seq_len:
            raise ConfigError(
                f"request {index} needs {total} positions, but the engine has "
                f"{self.info.max_seq_len}; shorten it or raise max_seq_len"
            )

    def _misalignment(self, request: Request, output: GenerationOutput) -> str | None:
        """Describe how the output's beams, logits or logprobs fail to line up with the request.

        Return None if there is the right number of each, and every logprob entry has its token.
        """
        input_length = len(output.prompt_token_ids) + len(request.prefix)
        wanted = request.output
        if len(output.beams) != request.sampling.beam_width:
            return f"{len(output.beams)} beams for a width of {request.sampling.beam_width}"
        context_rows = len(output.context_logits or ())
        if wanted.context_logits and context_rows != input_length:
            return f"{context_rows} rows of context logits for {input_length} tokens"
        if wanted.prompt_logprobs is not None:
            # Nothing predicts the first token, so it has no logprob.
            scored_tokens = (*output.prompt_token_ids, *request.prefix)[1:]
            if problem := _logprobs_misalignment(scored_tokens, output.prompt_logprobs):
                return f"prompt logprobs: {problem}"
        for beam in output.beams:
            if problem := _beam_misalignment(wanted, beam):
                return problem
        return None

    def _with_input_if_asked(self, request: Request, output: GenerationOutput) -> GenerationOutput:
        """Return the output with the input before each beam's text and tokens, if that was asked.

        The input is the prompt and the prefix, or for an encoder-decoder model the prefix alone.
        """
        if request.output.exclude_input_from_output:
            return output
        prompt_ids = () if self.deployment.shape.encoder_decoder else output.prompt_token_ids
        input_ids = (*prompt_ids, *request.prefix)
        input_text = self.decode(input_ids)
        beams = [
            replace(beam, text=input_text + beam.text, token_ids=(*input_ids, *beam.token_ids))
            for beam in output.beams
        ]
        return replace(output, beams=beams)


def _beam_misalignment(wanted: OutputConfig, beam: Beam) -> str | None:
    """Describe how the beam's requested logits or logprobs mismatch its tokens, or return None."""
    tokens, steps = beam.token_ids, beam.logprobs
    logit_rows = len(beam.generation_logits or ())
    if wanted.generation_logits and logit_rows != len(tokens):
        return f"{logit_rows} rows of logits for {len(tokens)} tokens"
    if wanted.logprobs is None:
        return None
    # Some engines do not report the end token's logprobs, and its entry is then empty.
    if beam.finish_reason == "stop" and len(steps) == len(tokens) and steps and not steps[-1]:
        tokens, steps = tokens[:-1], steps[:-1]
    problem = _logprobs_misalignment(tokens, steps)
    return f"logprobs: {problem}" if problem else None


def _logprobs_misalignment(
    tokens: Sequence[int], steps: Sequence[Mapping[int, float]]
) -> str | None:
    """Return None if each token has one entry of logprobs that contains it, else what is wrong."""
    if len(steps) != len(tokens):
        return f"{len(steps)} entries for {len(tokens)} tokens"
    for position, (token, step) in enumerate(zip(tokens, steps, strict=True)):
        if token not in step:
            return f"entry {position} lacks its own token, {token}"
    return None
