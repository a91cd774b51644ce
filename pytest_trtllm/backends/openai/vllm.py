"""The dialect of vLLM, which can name tokens by id on the completions endpoint."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ...core.chat import ChatReply, ReplyScript
from ...core.errors import Unsupported
from ...core.frozen import thaw
from ...core.generation import Adapter, GenerationOutput, Request
from ..standalone.server import logprob, vllm_steps
from .adapters import ListedAdapters
from .client import Refused
from .configuration import Reported
from .dialect import OUTPUT_PENALTIES, Completion, Dialect, Input, choices, literal_grammar

# The logit biases that make a model write the parts of a scripted reply in order.
_OPENING_BIAS, _THOUGHT_BIAS, _ANSWER_BIAS = 100, 65, 30
# This repetition penalty takes a biased token out of the lead once it has been written.
_USED_TOKEN_PENALTY = 4
_THINKING_BUDGET = 3
# The counters in /metrics of all generated tokens, and of the accepted drafts among them.
_GENERATED, _ACCEPTED = "generation_tokens", "spec_decode_num_accepted_tokens"


class VLLM(Dialect):
    """How to talk to a vLLM server."""

    name = "vllm"
    features = Dialect.features | {
        *OUTPUT_PENALTIES,
        "top_k",
        "seed",
        "min_length",
        "ignore_eos",
        "end_id",
        "repetition_penalty",
        "json_schema",
        "prompt_logprobs",
        "adapter",
        "images",
    }
    logprob_sizes = (20, 5, 1, 0)
    flags: ClassVar = {
        "cached_tokens": "--enable-prefix-caching --enable-prompt-tokens-details",
        "kv_cache_tokens": "--num-gpu-blocks-override",
        "max_loras": "--max-loras",
        "speculation": "--speculative-config --per-request-spec-decode-metrics summary",
        "prompt": "--chat-template",
        "tool parser": "--enable-auto-tool-choice --tool-call-parser",
        "reasoning parser": "--reasoning-parser",
    }

    def inspect(self) -> None:
        """Read vLLM's version, its KV cache's size and format, and its engine's configuration."""
        self.version = self.client.optional_json("/version").get("version", self.version)
        metrics = self.client.optional_text("/metrics")
        cache_line = re.search(r"^vllm:cache_config_info\{.*", metrics, re.MULTILINE)
        labels = dict(re.findall(r'(\w+)="([^"]*)"', cache_line[0] if cache_line else ""))
        sizes = {name: value for name, value in labels.items() if value.isdecimal()}
        self._counts_drafts = bool(_counter_values(metrics, _ACCEPTED))
        loading_needs = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        self._adapters = ListedAdapters(self.client, "/v1", "--lora-modules", loading_needs)
        block_size = int(sizes.get("block_size", 0))
        self.limits.tokens_per_block = block_size
        self.limits.kv_cache_tokens = block_size * int(sizes.get("num_gpu_blocks", 0))
        self.add_to_report("/v1/models", checkpoint=self.card.get("root"))
        self._read_server_info()
        self.add_to_report("/metrics", kv_cache_dtype=labels.get("cache_dtype"))

    def _read_server_info(self) -> None:
        """Add the dtype, quantisation and parallelism that /server_info gives to `report`.

        vLLM has that route only with VLLM_SERVER_DEV_MODE=1. Every release gives the configuration
        as one line of text, as in the log, and only later ones as JSON too.
        """
        line = str(self.client.optional_json("/server_info").get("vllm_config", ""))
        # The first of each name is the engine's own. Nested settings come later in the line.
        config = dict(reversed(re.findall(r", +(\w+)=([\w.-]+)", line)))
        self.add_to_report(
            "/server_info",
            dtype=config.get("dtype", "").removeprefix("torch."),
            kv_cache_dtype=config.get("kv_cache_dtype"),
            tp=int(config.get("tensor_parallel_size", 0)),
            pp=int(config.get("pipeline_parallel_size", 0)),
        )
        if method := config.get("quantization"):
            quantization = None if method == "None" else method
            self.report["quantization"] = Reported(quantization, "/server_info")

    def lora_settings(self) -> Mapping[str, int]:
        """Return the number of adapter slots in /metrics as `max_loras`, or {} if it has none."""
        match = re.search(r'\bmax_lora="(\d+)"', self.client.optional_text("/metrics"))
        return {"max_loras": int(match[1])} if match else {}

    def serve(self, adapter: Adapter) -> Mapping[str, Any]:
        """Find or load the adapter on the server, and return the `model` field that selects it."""
        return {"model": self._adapters.name_of(adapter)}

    def close(self) -> None:
        """Unload the LoRA adapters that this run loaded on the server."""
        self._adapters.unload()

    def chat(self, body: Mapping[str, Any], script: ReplyScript) -> ChatReply:
        """Send a chat request that returns token ids, and forces the script's answer if it has one.

        The answer is forced by a grammar. A reasoning model's thought is cut short, where the
        server takes a thinking budget.
        """
        body = {**body, "return_token_ids": True}
        # A grammar alone would spell a marker in pieces, and some parsers look for its token.
        bias = dict.fromkeys((*script.ids["closing"], *script.ids["answer"]), _ANSWER_BIAS)
        if script.closing and (script.answer or "response_format" in body):
            try:
                return super().chat(_with_brief_reasoning(body, script, bias), script)
            except Refused as error:
                if "thinking_token_budget" not in str(error):
                    raise
        if script.answer:
            body = {**body, **_forcing_fields(script.text, bias)}
        return super().chat(body, script)

    def send_alone(self, send: Callable[[], GenerationOutput]) -> GenerationOutput:
        """Call `send`, and return its output with the decode steps by the counters in /metrics.

        Older releases report speculation only there. The counters are used only if they grew by
        exactly this request's tokens, as they also count those of the server's other clients.
        """
        if not self._counts_drafts:
            return send()
        before = self.client.optional_text("/metrics")
        output = send()
        after = self.client.optional_text("/metrics")
        generated, accepted = (
            sum(_counter_values(after, name)) - sum(_counter_values(before, name))
            for name in (_GENERATED, _ACCEPTED)
        )
        if output.steps is not None or generated != len(output.token_ids):
            return output
        return replace(output, steps=generated - accepted)

    def complete(self, request: Request, prompt: Input) -> Completion:
        """Send one request to /v1/completions, and return its text, token ids and logprobs."""
        sampling, output = request.sampling, request.output
        if request.stream and output.prompt_logprobs is not None:
            raise Unsupported("vLLM does not stream prompt_logprobs; leave out one of the two")
        response_format = None
        if sampling.json_schema is not None:
            schema = {"name": "reply", "schema": thaw(sampling.json_schema)}
            response_format = {"type": "json_schema", "json_schema": schema}
        # A request's own end token takes the place of the model's.
        replaces_end = sampling.end_id is not None
        stop_token_ids = [sampling.end_id] if replaces_end and not sampling.ignore_eos else None
        # Whatever is left out would come from the model's generation_config.json.
        events = self.post_completion(
            request,
            prompt,
            top_k=sampling.top_k or -1,
            min_p=0.0,
            seed=sampling.seed,
            min_tokens=sampling.min_length,
            ignore_eos=sampling.ignore_eos or replaces_end,
            stop_token_ids=stop_token_ids,
            repetition_penalty=sampling.repetition_penalty,
            response_format=response_format,
            logprobs=output.logprobs,
            prompt_logprobs=output.prompt_logprobs,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
        )
        result, parts = self.parse_completion(events), choices(events)
        result.token_ids = [token for part in parts for token in part.get("token_ids") or ()]
        result.logprobs = [step for part in parts for step in vllm_steps(part.get("logprobs"))]
        if speculation := (events[-1].get("metrics") or {}).get("speculative_decoding"):
            result.steps = len(result.token_ids) - speculation["num_accepted_draft_tokens"]
        result.prompt_ids = parts[0].get("prompt_token_ids")
        # The prompt's first token has no logprobs.
        result.prompt_logprobs = [
            {int(token): logprob(entry["logprob"]) for token, entry in step.items()}
            for step in (parts[0].get("prompt_logprobs") or ())[1:]
        ]
        return result


def _counter_values(metrics: str, name: str) -> list[float]:
    """Return a counter's value for each of the server's engines, from the text of /metrics."""
    pattern = rf"^vllm:{name}_total\{{.*\}} (\S+)$"
    return [float(value) for value in re.findall(pattern, metrics, re.MULTILINE)]


def _forcing_fields(text: str, bias: Mapping[int, int]) -> dict[str, Any]:
    """Return the request fields that allow only `text` as the output, with this logit bias."""
    return {"structured_outputs": {"grammar": literal_grammar(text)}, "logit_bias": bias}


def _with_brief_reasoning(
    body: Mapping[str, Any], script: ReplyScript, answer_bias: Mapping[int, int]
) -> dict[str, Any]:
    """Return the chat body with fields that end the reasoning early and then force any answer.

    With a reasoning parser, a grammar applies only once the reasoning is over. So a thinking budget
    cuts that short, and logit biases write it, with a penalty that uses each biased token up.
    """
    bias = {
        **answer_bias,
        **dict.fromkeys(script.ids["thought"], _THOUGHT_BIAS),
        **dict.fromkeys(script.ids["opening"], _OPENING_BIAS),
    }
    result = dict(body)
    if script.answer:
        result |= _forcing_fields(script.answer, bias)
    result["thinking_token_budget"] = _THINKING_BUDGET
    result["repetition_penalty"] = _USED_TOKEN_PENALTY if script.answer else 1
    # Only an enum is safe, as a format with any free text would be filled with the biased tokens.
    schema = body.get("response_format", {}).get("json_schema", {}).get("schema", {})
    if script.opening and "enum" in schema:
        result |= {"logit_bias": bias, "repetition_penalty": _USED_TOKEN_PENALTY}
    return result
