"""TensorRT-LLM, through its LLM API."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any


def lora_config_class() -> Any:
    for home in ("_torch.peft.lora.config", "lora_helper"):
        with suppress(ImportError, AttributeError):
            return import_module(f"tensorrt_llm.{home}").LoraConfig
    return import_module("tensorrt_llm.lora_manager").LoraConfig


def built(name: str, value: Any, check: Any = lambda *_: None) -> Any:
    """The library turns most mappings into objects itself, but not these.

    `check` is shown each mapping with the class that is to take its keys.
    """
    if not isinstance(value, dict):
        return value
    llmapi, fields = import_module("tensorrt_llm.llmapi"), dict(value)
    if name == "speculative_config":
        kinds = import_module("tensorrt_llm.llmapi.llm_args")
        # No one spelling of this is read by every release.
        if str(fields.pop("decoding_type", "")).replace("_", "") == "DraftTarget":
            kind = kinds.DraftTargetDecodingConfig
        elif hasattr(kinds.DecodingBaseConfig, "from_dict"):
            config = kinds.DecodingBaseConfig.from_dict(dict(value))
            check(name, fields, type(config))
            return config
        else:
            return value
    elif name == "quant_config":
        kind = llmapi.QuantConfig
        fields |= {k: llmapi.QuantAlgo[v] for k, v in value.items() if k.endswith("algo") and v}
    elif name == "lora_config":
        kind = lora_config_class()
    elif name == "build_config":
        kind = llmapi.BuildConfig
        fields = {k: built(k, v, check) for k, v in value.items() if k != "plugin_config"}
    else:
        return value
    check(name, fields, kind)
    config = kind(**fields)
    for key, item in (value.get("plugin_config") or {}).items():
        if not hasattr(config.plugin_config, key):
            raise ValueError(f"plugin_config has no {key}")
        setattr(config.plugin_config, key, item)
    return config


def in_dtype(model: str, dtype: str, scratch: str) -> str:
    """The PyTorch flow takes its dtype from config.json, so give it links and a changed copy."""
    config = json.loads(Path(model, "config.json").read_text(encoding="utf-8-sig"))
    if (config.get("dtype") or config.get("torch_dtype")) == dtype:
        return model
    folder = tempfile.mkdtemp(prefix=f"{dtype}-", dir=scratch or None)
    for path in Path(model).iterdir():
        if path.name != "config.json":
            Path(folder, path.name).symlink_to(path.resolve())
    for part in filter(None, (config, config.get("text_config"))):
        part.update(dtype=dtype, torch_dtype=dtype)
    Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


@contextmanager
def engine(settings: dict[str, Any]) -> Iterator[Any]:
    import tensorrt_llm

    adapters: dict[str, int] = {}
    forced = len(settings["forced"])

    def submit(llm: Any, request: dict[str, Any]) -> Any:
        values = {"max_tokens": request["max_tokens"] + forced, "logprobs": settings["logprobs"]}
        if request["ignore_eos"]:
            values |= {"ignore_eos": True} | dict.fromkeys(("end_id", "pad_id"), settings["end_id"])
        lora = None
        if path := request.get("adapter"):
            number = adapters.setdefault(path, len(adapters) + 1)
            source = "nemo" if path.endswith(".nemo") else "hf"
            kind = import_module("tensorrt_llm.executor.request").LoRARequest
            lora = kind(f"adapter-{number}", number, path, lora_ckpt_source=source)
        params = tensorrt_llm.SamplingParams(**values)
        return llm.generate_async(request["prompt"], sampling_params=params, lora_request=lora)

    def reply(future: Any) -> dict[str, Any]:
        output = future.result().outputs[0]
        steps = [{t: entry.logprob for t, entry in step.items()} for step in output.logprobs or ()]
        return {
            "text": output.text,
            "tokens": output.token_ids[forced:],
            "logprobs": steps[forced:],
        }

    arguments = {name: built(name, value) for name, value in settings["arguments"].items()}
    with tempfile.TemporaryDirectory() as scratch:
        if settings["flow"] == "engine":
            kind, model = import_module("tensorrt_llm._tensorrt_engine").LLM, settings["model"]
        else:
            kind, model = tensorrt_llm.LLM, in_dtype(settings["model"], arguments["dtype"], scratch)
        with kind(model=model, tokenizer=settings["tokenizer"], **arguments) as llm:
            yield lambda batch: list(map(reply, [submit(llm, request) for request in batch]))
