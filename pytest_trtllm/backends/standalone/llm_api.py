"""Runs TensorRT-LLM through its LLM API."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any


def lora_config_class() -> Any:
    """Return TensorRT-LLM's LoraConfig class, from whichever module this release keeps it in."""
    for module_name in ("_torch.peft.lora.config", "lora_helper"):
        with suppress(ImportError, AttributeError):
            return import_module(f"tensorrt_llm.{module_name}").LoraConfig
    return import_module("tensorrt_llm.lora_manager").LoraConfig


def as_config_object(name: str, value: Any, check_keys: Any = lambda *_: None) -> Any:
    """Return the value of the `LLM` argument `name` in the form that TensorRT-LLM takes.

    A dict for `speculative_config`, `quant_config`, `lora_config` or `build_config` becomes a
    config object. Any other value is returned unchanged, as the library converts those itself.
    `check_keys(name, fields, config_class)` is called for each dict that is converted.
    """
    if not isinstance(value, dict):
        return value
    llmapi, fields = import_module("tensorrt_llm.llmapi"), dict(value)
    if name == "speculative_config":
        llm_args = import_module("tensorrt_llm.llmapi.llm_args")
        decoding_type = str(fields.pop("decoding_type", ""))
        # No single spelling of this type is read by every release.
        if decoding_type.replace("_", "") == "DraftTarget":
            config_class = llm_args.DraftTargetDecodingConfig
        elif hasattr(llm_args.DecodingBaseConfig, "from_dict"):
            config = llm_args.DecodingBaseConfig.from_dict(dict(value))
            check_keys(name, fields, type(config))
            return config
        else:
            return value
    elif name == "quant_config":
        config_class = llmapi.QuantConfig
        for key, item in value.items():
            if key.endswith("algo") and item:
                fields[key] = llmapi.QuantAlgo[item]
    elif name == "lora_config":
        config_class = lora_config_class()
    elif name == "build_config":
        config_class = llmapi.BuildConfig
        fields = {
            key: as_config_object(key, item, check_keys)
            for key, item in value.items()
            if key != "plugin_config"
        }
    else:
        return value
    check_keys(name, fields, config_class)
    config = config_class(**fields)
    for key, item in (value.get("plugin_config") or {}).items():
        if not hasattr(config.plugin_config, key):
            raise ValueError(f"plugin_config has no {key}")
        setattr(config.plugin_config, key, item)
    return config


def model_folder_in_dtype(model: str, dtype: str, scratch: str) -> str:
    """Return a folder of the model whose config.json names `dtype`, as the PyTorch flow needs.

    That is `model` itself if its config does. Otherwise it is a new folder in `scratch`, with a
    changed copy of the config and links to the other files.
    """
    config = json.loads(Path(model, "config.json").read_text(encoding="utf-8-sig"))
    if (config.get("dtype") or config.get("torch_dtype")) == dtype:
        return model
    folder = tempfile.mkdtemp(prefix=f"{dtype}-", dir=scratch or None)
    for path in Path(model).iterdir():
        if path.name != "config.json":
            Path(folder, path.name).symlink_to(path.resolve())
    for section in (config, config.get("text_config")):
        if section:
            section.update(dtype=dtype, torch_dtype=dtype)
    Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


@contextmanager
def engine(settings: dict[str, Any]) -> Iterator[Any]:
    """Load TensorRT-LLM, and yield a function that maps a batch of requests to greedy replies."""
    import tensorrt_llm

    adapter_ids: dict[str, int] = {}
    # A model such as BART begins every output with fixed tokens, which replies leave out.
    start_tokens = len(settings["forced"])

    def submit(llm: Any, request: dict[str, Any]) -> Any:
        """Submit one request without waiting, and return the library's future for it."""
        values = {
            "max_tokens": request["max_tokens"] + start_tokens,
            "logprobs": settings["logprobs"],
        }
        if request["ignore_eos"]:
            values.update(ignore_eos=True, end_id=settings["end_id"], pad_id=settings["end_id"])
        lora = None
        if path := request.get("adapter"):
            adapter_id = adapter_ids.setdefault(path, len(adapter_ids) + 1)
            source = "nemo" if path.endswith(".nemo") else "hf"
            request_class = import_module("tensorrt_llm.executor.request").LoRARequest
            lora = request_class(f"adapter-{adapter_id}", adapter_id, path, lora_ckpt_source=source)
        params = tensorrt_llm.SamplingParams(**values)
        return llm.generate_async(request["prompt"], sampling_params=params, lora_request=lora)

    def await_reply(future: Any) -> dict[str, Any]:
        """Wait for a submitted request, and return its text, token ids and logprobs."""
        output = future.result().outputs[0]
        steps = [
            {token: entry.logprob for token, entry in step.items()}
            for step in output.logprobs or ()
        ]
        return {
            "text": output.text,
            "tokens": output.token_ids[start_tokens:],
            "logprobs": steps[start_tokens:],
        }

    arguments = {
        name: as_config_object(name, value) for name, value in settings["arguments"].items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        if settings["flow"] == "engine":
            llm_class = import_module("tensorrt_llm._tensorrt_engine").LLM
            model = settings["model"]
        else:
            llm_class = tensorrt_llm.LLM
            model = model_folder_in_dtype(settings["model"], arguments["dtype"], scratch)
        with llm_class(model=model, tokenizer=settings["tokenizer"], **arguments) as llm:

            def generate(batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
                """Submit all the requests together, and return their replies in order."""
                futures = [submit(llm, request) for request in batch]
                return [await_reply(future) for future in futures]

            yield generate
