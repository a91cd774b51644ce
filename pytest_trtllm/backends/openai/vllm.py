"""vLLM, which can name tokens by id on the completions endpoint."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from ...core.chat import ChatReply, Script
from ...core.errors import Unsupported
from ...core.frozen import thaw
from ...core.generation import Adapter, Request
from ..standalone.server import logprob, vllm_steps
from .adapters import ListedAdapters
from .client import Refused
from .configuration import Reported
from .dialect import Completion, Dialect, Input, choices, literal


class VLLM(Dialect):
    name = "vllm"
    # Its presence and frequency penalties leave the prompt out, which ours count.
    features = Dialect.features | {
        "top_k",
        "seed",
        "min_length",
        "ignore_eos",
        "end_id",
        "repetition_penalty",
        "json_schema",
        "prompt_logprobs",
        "adapter",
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
        self.version = self.client.facts("/version").get("version", self.version)
        cache = re.search(r"^vllm:cache_config_info\{.*", self.client.optional("/metrics"), re.M)
        labels = dict(re.findall(r'(\w+)="([^"]*)"', cache[0] if cache else ""))
        sizes = {name: value for name, value in labels.items() if value.isdecimal()}
        needs = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        self._listed = ListedAdapters(self.client, "/v1", "--lora-modules", needs)
        block = self.limits["tokens_per_block"] = int(sizes.get("block_size", 0))
        self.limits["kv_cache_tokens"] = block * int(sizes.get("num_gpu_blocks", 0))
        self.add_to_report("/v1/models", checkpoint=self.card.get("root"))
        self._read_server_info()
        self.add_to_report("/metrics", kv_cache_dtype=labels.get("cache_dtype"))

    def _read_server_info(self) -> None:
        """Add the engine's configuration, which it gives only with VLLM_SERVER_DEV_MODE=1.

        Every release has it as one line of text, as in the log, and only later ones as JSON too.
        """
        line = str(self.client.facts("/server_info").get("vllm_config", ""))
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
        found = re.search(r'\bmax_lora="(\d+)"', self.client.optional("/metrics"))
        return {"max_loras": int(found[1])} if found else {}

    def serve(self, adapter: Adapter) -> Mapping[str, Any]:
        return {"model": self._listed.name_of(adapter)}

    def close(self) -> None:
        self._listed.unload()

    def chat(self, body: Mapping[str, Any], script: Script) -> ChatReply:
        body, ids = {**body, "return_token_ids": True}, script.ids
        # A grammar would spell a marker in pieces, and some parsers look for its token.
        bias = dict.fromkeys((*ids["closing"], *ids["answer"]), 30)

        def forced(text: str, bias: Mapping[int, int]) -> dict[str, Any]:
            grammar = {"structured_outputs": {"grammar": literal(text)}, "logit_bias": bias}
            return {**body, **(grammar if script.answer else {})}

        # With a reasoning parser, a grammar holds only once the reasoning is over. So cut that
        # short, and let a bias write it, of which the penalty uses each token up.
        if script.closing and (script.answer or "response_format" in body):
            begun = bias | dict.fromkeys(ids["thought"], 65) | dict.fromkeys(ids["opening"], 100)
            brief: dict[str, Any] = {"thinking_token_budget": 3}
            brief["repetition_penalty"] = 4 if script.answer else 1
            # A format with any free text in it would be filled with the biased tokens.
            schema = body.get("response_format", {}).get("json_schema", {}).get("schema", {})
            if script.opening and "enum" in schema:
                brief |= {"logit_bias": begun, "repetition_penalty": 4}
            try:
                return super().chat(forced(script.answer, begun) | brief, script)
            except Refused as error:
                if "thinking_token_budget" not in str(error):
                    raise
        return super().chat(forced(script.text, bias), script)

    def complete(self, request: Request, prompt: Input) -> Completion:
        sampling, output = request.sampling, request.output
        if request.stream and output.prompt_logprobs is not None:
            raise Unsupported("vLLM does not stream prompt_logprobs; leave out one of the two")
        schema = {"name": "reply", "schema": thaw(sampling.json_schema)}
        ends = [sampling.end_id]
        guided = sampling.json_schema is not None
        # Whatever is left out would come from the model's generation_config.json.
        events = self.post(
            request,
            prompt,
            top_k=sampling.top_k or -1,
            min_p=0.0,
            seed=sampling.seed,
            min_tokens=sampling.min_length,
            # Another end token takes the place of the model's.
            ignore_eos=sampling.ignore_eos or sampling.end_id is not None,
            stop_token_ids=None if sampling.ignore_eos or sampling.end_id is None else ends,
            repetition_penalty=sampling.repetition_penalty,
            response_format={"type": "json_schema", "json_schema": schema} if guided else None,
            logprobs=output.logprobs,
            prompt_logprobs=output.prompt_logprobs,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
        )
        result, parts = self.completion(events), choices(events)
        result.token_ids = [token for part in parts for token in part.get("token_ids") or ()]
        result.logprobs = [step for part in parts for step in vllm_steps(part.get("logprobs"))]
        if drafts := (events[-1].get("metrics") or {}).get("speculative_decoding"):
            result.steps = len(result.token_ids) - drafts["num_accepted_draft_tokens"]
        result.prompt_ids = parts[0].get("prompt_token_ids")
        result.prompt_logprobs = [
            {int(token): logprob(entry["logprob"]) for token, entry in step.items()}
            for step in (parts[0].get("prompt_logprobs") or ())[1:]
        ]
        return result
