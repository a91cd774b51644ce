"""From a folder to a model in memory."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

import torch
import transformers

from ...core.deployment import Deployment
from ...core.errors import ConfigError, Unavailable, Unsupported
from ...core.llm import EngineInfo
from ..quantized.checkpoint import Checkpoint, readable
from . import anatomy, products

_RELEASE = tuple(int(part) for part in transformers.__version__.split(".")[:2])
DTYPE_ARGUMENT = "dtype" if _RELEASE >= (4, 56) else "torch_dtype"


def pick_device(deployment: Deployment) -> str:
    wanted = deployment.spec.device
    if wanted == "cuda" and not torch.cuda.is_available():
        raise Unavailable(f"device is cuda, but torch {torch.__version__} sees no GPU; use cpu")
    # It plans anew for each length, which makes a decode step several times as slow.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return "cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu"


def info(deployment: Deployment, device: str, **fields: Any) -> EngineInfo:
    versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
    return EngineInfo(
        backend="transformers",
        device=torch.cuda.get_device_name() if device == "cuda" else "cpu",
        end_ids=deployment.shape.end_ids,
        versions=versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {}),
        **fields,
    )


def load_config(folder: str, trust_remote_code: bool) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, KeyError) as error:
        # Some models have a type but no code of their own, and name the architecture that they are.
        with suppress(OSError, ValueError, LookupError, AttributeError, TypeError):
            stored, _ = transformers.PretrainedConfig.get_config_dict(folder)
            if (
                stored.pop("model_type") not in transformers.CONFIG_MAPPING
                and "auto_map" not in stored
            ):
                return getattr(transformers, stored["architectures"][0]).config_class(**stored)
        raise Unsupported(
            f"transformers {transformers.__version__} cannot run the model in {folder}: "
            f"{str(error).splitlines()[0]}\nUpgrade transformers, set trust_remote_code if the "
            "model brings its own code, or record from an engine that you trust (oracle: engine)"
        ) from error


def model_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map"):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise Unsupported(
        f"the model type {config.model_type!r} does not generate text in transformers "
        f"{transformers.__version__}; give a decoder-only or encoder-decoder language model"
    )


def load_dequantised(
    deployment: Deployment, configured: str, dtype: str, placed: Any = torch.asarray, **options: Any
) -> Any:
    """The weights of `weights_dir`, in the model that the folder `configured` describes."""
    folder, trusted = deployment.weights_dir, deployment.spec.trust_remote_code
    config = load_config(configured, trusted)
    # Some exporters untie the head, to rotate or quantise it.
    tied = getattr(load_config(folder, trusted), "tie_word_embeddings", False)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
        part.tie_word_embeddings = tied
    export = Checkpoint(folder, deployment.weights.stored)
    original = deployment.original.stored
    layout = export if original.unknown else Checkpoint(deployment.model_dir, original)
    state = {name: placed(one) for name, one in export.state(layout, getattr(torch, dtype))}
    return load_model(folder, dtype, trusted, config=config, state_dict=state, **options)


def load_model(folder: str, dtype: str, trust_remote_code: bool = False, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()
    config = options["config"] = options.get("config") or load_config(folder, trust_remote_code)
    loader = model_class(config)
    if "state_dict" in options:
        # An auto class wants a folder, and would read the weights there.
        with torch.device("meta"):
            loader = type(loader.from_config(config, trust_remote_code=trust_remote_code))
    with readable(folder):
        model, found = loader.from_pretrained(
            None if "state_dict" in options else folder,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **{DTYPE_ARGUMENT: getattr(torch, dtype)},
            **options,
        )
    # transformers would go on with random values in their place.
    if found["missing_keys"] and "distributed_config" not in options:
        raise ConfigError(
            f"the checkpoint in {folder} lacks {len(found['missing_keys'])} weights, such as "
            f"{min(found['missing_keys'])}; fetch or export it again"
        )
    model.eval().requires_grad_(False)
    for linear in (module for module in model.modules() if type(module) in anatomy.LINEARS):
        plain = type(linear.weight) is torch.nn.Parameter and "forward" not in vars(linear)
        if plain and linear.weight.is_cpu:
            linear.forward = functools.partial(products.whole, linear)
    if "distributed_config" in options:
        _mend_stage(model)
    return model


def _mend_stage(model: Any) -> None:
    layers = anatomy.decoder_layers(model)
    for index, layer in enumerate(layers):
        if isinstance(layer, torch.nn.Identity):
            hook = functools.partial(_keep_cache_length, index)
            layer.register_forward_pre_hook(hook, with_kwargs=True)
    if isinstance(layers[-1], torch.nn.Identity):
        # transformers takes the final norm off an earlier stage only if it is named `norm`.
        plan = list(model.config.base_model_pp_plan)
        for name in plan[plan.index("layers") + 1 :]:
            setattr(model.base_model, name, torch.nn.Identity())


def _keep_cache_length(index: int, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Give a layer of another pipeline stage an empty entry for each token.

    transformers sizes the attention mask by the first layer's cache. Later stages never fill it,
    and would decode a padded batch under the wrong mask.
    """
    # Models pass it under several names.
    for cache in (one for one in (*args, *kwargs.values()) if isinstance(one, transformers.Cache)):
        blank = args[0].new_zeros(len(args[0]), 1, args[0].shape[1], 1)
        cache.update(blank, blank, index)
