"""The PyTorch flow."""

import json
from pathlib import Path

import standin_model

from .._release import HAS_SAMPLER_TYPE, RELEASE
from ..executor.result import RequestError, wants_logprobs
from .base import BaseLLM
from .encoding import Encoder
from .llm_args import QuantAlgo, QuantConfig, TorchLlmArgs

if RELEASE >= "1.3" and not HAS_SAMPLER_TYPE:
    TORCH_LLMARGS_REMOVED_ARGS = frozenset({"sampler_type"})


class LLM(BaseLLM):
    def __init__(self, model, **kwargs):
        removed = RELEASE >= "1.3" and not HAS_SAMPLER_TYPE
        if removed and kwargs.pop("sampler_type", "auto") not in ("auto", "TorchSampler"):
            raise ValueError("TRTLLMSampler has been removed")
        super().__init__(TorchLlmArgs, model=model, **kwargs)
        args, config = self.args, json.loads(Path(model, "config.json").read_text())
        if getattr(args, "encode_only", None):
            self.encode = Encoder(model, config, args, self.tokenizer).encode
            self.dead = "generate_async() is not available when encode_only=True"
            return
        # The dtype argument is not read.
        dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
        self.network = standin_model.model(model, dtype)
        self.max_seq_len = args.max_seq_len or config.get("max_position_embeddings", 2048)
        self.sampler = self._sampler()
        if args.kv_cache_config.dtype not in ("auto", "fp8", "nvfp4")[: 2 + (RELEASE != "1.0")]:
            raise ValueError("Overriding KV cache quantization with an invalid type")
        if (args.max_beam_width or 1) > 1 and RELEASE == "1.0":
            assert self.sampler == "cpp", "TorchSampler only supports beam_width = 1"
        if config.get("is_encoder_decoder"):
            assert RELEASE >= "1.3", "Unknown architecture for AutoModelForCausalLM"
            assert args.kv_cache_config.cross_kv_cache_fraction, "set cross_kv_cache_fraction"
        if args.lora_config:
            assert args.lora_config.lora_target_modules, "Expecting at least one lora target module"
        if (path := Path(model, "hf_quant_config.json")).is_file():
            stated = json.loads(path.read_text())["quantization"]
            algorithms = {key: QuantAlgo(name) for key, name in stated.items() if "algo" in key}
            args._quant_config = QuantConfig(**algorithms)

    def _sampler(self):
        args, speculation = self.args, self.args.speculative_config
        kind = speculation and speculation.decoding_type
        if kind == "MTP" or (kind == "Eagle" and getattr(speculation, "eagle3_one_model", True)):
            return "speculative"
        if kind == "Draft_Target" and RELEASE >= "1.3":
            return "speculative"
        if RELEASE == "1.0":
            chosen = "mixed" if args.enable_mixed_sampler else "torch"
            return "cpp" if args.enable_trtllm_sampler else chosen
        kind = getattr(args, "sampler_type", None)
        beams = kind == "auto" and RELEASE < "1.3" and (args.max_beam_width or 1) > 1
        return "cpp" if kind == "TRTLLMSampler" or beams else "torch"

    def check(self, length, params):
        """Raises as the client does, and returns what the worker would fail the request with."""
        args = self.args
        if RELEASE == "1.0" and params.prompt_logprobs:
            raise ValueError("prompt_logprobs is not supported in the PyTorch backend yet")
        if RELEASE == "1.0" and (params.logprobs or 0) > 1:
            raise ValueError("PyTorch backend currently only supports `logprobs=1`")
        if length > (args.max_num_tokens or 8192) and not args.enable_chunked_prefill:
            kind = ValueError if RELEASE == "1.0" else RequestError
            raise kind(f"The prompt length ({length}) should not exceed max_num_tokens")
        if params.best_of != (args.max_beam_width or 1):
            return f"Request beam width {params.best_of} is not equal to max_beam_width"
        if params.use_beam_search and RELEASE >= "1.3" and params.logprobs:
            return "beams take logprobs=0 alone"
        penalties = params.repetition_penalty or params.presence_penalty or params.frequency_penalty
        if params.use_beam_search and penalties and (self.sampler, RELEASE) == ("torch", "1.3"):
            return "penalties are not supported with beam search"
        if args.pipeline_parallel_size > 1 and RELEASE < "1.3" and wants_logprobs(params):
            self.dead = "only the last pipeline stage has logprobs"
            return self.dead
        outputs = params.return_context_logits or params.return_generation_logits
        if self.sampler == "speculative" and (outputs or params.logprobs or params.prompt_logprobs):
            if RELEASE < "1.3":
                self.dead = "return_log_probs not implemented for MTPSampler"
            return self.dead or "logprobs are not supported with speculative decoding"
        return None
