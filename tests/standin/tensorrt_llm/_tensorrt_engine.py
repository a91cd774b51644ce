"""The engine flow."""

import json
from dataclasses import asdict
from pathlib import Path

import standin_model

from ._release import VERSION, only_in
from .llmapi import llm_args
from .llmapi.base import BaseLLM

only_in(__name__, "1.0", "1.2")


class LLM(BaseLLM):
    sampler = "engine"

    def __init__(self, model, **kwargs):
        super().__init__(llm_args.TrtLlmArgs, model=model, **kwargs)
        assert self.args.kv_cache_config.dtype == "auto", "KvCacheConfig.dtype is not supported"
        self._config = json.loads(Path(model, "config.json").read_text())
        if "build_config" in self._config:
            self._weights = Path(model, "rank0.engine").read_text()
            self._check_engine()
        else:
            self._weights, self._config = model, self._built(self._config)
            print(f"Building an engine from {model}", flush=True)
        self._build = self._config["build_config"]
        self.network = standin_model.model(
            self._weights, self._config["pretrained_config"]["dtype"]
        )
        self.max_seq_len = self._build["max_seq_len"]

    def _check_engine(self):
        args, config = self.args, self._config
        if config["version"] != VERSION:
            raise RuntimeError(f"The engine was built by {config['version']}, not {VERSION}")
        if args.tensor_parallel_size not in (1, config["pretrained_config"]["mapping"]["tp_size"]):
            raise ValueError("tensor_parallel_size is not consistent with the loaded engine")
        for name in ("max_batch_size", "max_num_tokens"):
            if (getattr(args, name) or 0) > config["build_config"][name]:
                raise ValueError(f"{name} is greater than build_config.{name}")
        if args.lora_config:
            assert config["build_config"]["lora_config"]["lora_target_modules"], "no LoRA plugin"

    def _built(self, source):
        """Limits given beside a build_config are not read."""
        args = self.args
        build = asdict(args.build_config or llm_args.BuildConfig())
        build["max_seq_len"] = build["max_seq_len"] or source["max_position_embeddings"]
        reach = build["max_seq_len"] * build["max_batch_size"]
        build["max_num_tokens"] = min(build["max_num_tokens"], reach)
        stated = source.get("dtype") or source["torch_dtype"]
        automatic = "float16" if stated == "float32" else stated
        tp, pp = args.tensor_parallel_size, args.pipeline_parallel_size
        model = {
            "architecture": source["architectures"][0],
            "dtype": automatic if args.dtype == "auto" else args.dtype,
            "mapping": {"world_size": tp * pp, "tp_size": tp, "pp_size": pp},
            "quantization": asdict(args.quant_config or llm_args.QuantConfig()),
        }
        return {"version": VERSION, "pretrained_config": model, "build_config": build}

    def save(self, engine_dir):
        Path(engine_dir, "config.json").write_text(json.dumps(self._config))
        for rank in range(self._config["pretrained_config"]["mapping"]["world_size"]):
            Path(engine_dir, f"rank{rank}.engine").write_text(self._weights)

    def check(self, length, params):
        generation, context = (
            self.args.gather_generation_logits,
            self._build["gather_context_logits"],
        )
        if length + params.max_tokens > self.max_seq_len:
            raise ValueError("The prompt length and max_tokens should not exceed max_seq_len")
        if params.best_of > self._build["max_beam_width"]:
            raise ValueError("best_of cannot exceed max_beam_width")
        if params.prompt_logprobs and not context:
            raise ValueError("prompt_logprobs requires `gather_context_logits=True`")
        if params.logprobs and not generation:
            raise ValueError("logprobs requires `gather_generation_logits=True`")
        if params.return_context_logits and not context:
            return "Return context logit need to build engine with gather_context_logits"
        if params.return_generation_logits and not generation:
            return "To return generation logits, gather_generation_logits must be enabled"
        return None
