"""vLLM, which can name tokens by id on the completions endpoint."""

from __future__ import annotations

import re

from ...core.errors import Unsupported
from ...core.frozen import thaw
from ...core.generation import Request
from ..standalone.server import logprob, vllm_steps
from .dialect import Completion, Dialect, Input, choices


class VLLM(Dialect):
    name = "vllm"
    # Its presence and frequency penalties leave the prompt out, which ours count.
    features = Dialect.features | {
        "top_k",
        "seed",
        "min_length",
        "ignore_eos",
        "repetition_penalty",
        "json_schema",
        "prompt_logprobs",
    }
    logprob_sizes = (20, 5, 1, 0)

    def inspect(self) -> None:
        self.version = self.client.facts("/version").get("version", self.version)
        cache = re.search(r"^vllm:cache_config_info\{.*", self.client.optional("/metrics"), re.M)
        sizes = dict(re.findall(r'(\w+)="(\d+)"', cache[0] if cache else ""))
        block = self.limits["tokens_per_block"] = int(sizes.get("block_size", 0))
        self.limits["kv_cache_tokens"] = block * int(sizes.get("num_gpu_blocks", 0))

    def complete(self, request: Request, prompt: Input) -> Completion:
        sampling, output = request.sampling, request.output
        if request.stream and output.prompt_logprobs is not None:
            raise Unsupported("vLLM does not stream prompt_logprobs; leave out one of the two")
        schema = {"name": "reply", "schema": thaw(sampling.json_schema)}
        guided = sampling.json_schema is not None
        # Whatever is left out would come from the model's generation_config.json.
        events = self.post(
            request,
            prompt,
            top_k=sampling.top_k or -1,
            min_p=0.0,
            seed=sampling.seed,
            min_tokens=sampling.min_length,
            ignore_eos=sampling.ignore_eos,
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
        result.prompt_ids = parts[0].get("prompt_token_ids")
        result.prompt_logprobs = [
            {int(token): logprob(entry["logprob"]) for token, entry in step.items()}
            for step in (parts[0].get("prompt_logprobs") or ())[1:]
        ]
        return result
