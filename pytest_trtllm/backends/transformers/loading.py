"""Loading a transformers model and its config from a folder, for the engine and the oracle."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

import torch
import transformers

from ...core.deployment import Deployment
from ...core.errors import ConfigError, Unavailable, Unsupported
from ...core.llm import EngineInfo
from ..quantized.at_load import quantised_weights
from ..quantized.checkpoint import Checkpoint, reporting_damage
from . import anatomy, products

_RELEASE = tuple(int(part) for part in transformers.__version__.split(".")[:2])
DTYPE_ARGUMENT = "dtype" if _RELEASE >= (4, 56) else "torch_dtype"


def pick_device(deployment: Deployment) -> str:
    """Return "cuda" if there is a GPU and the spec does not ask for the CPU, and else "cpu".

    Raise Unavailable if it asks for a GPU and there is none. This also switches off cuDNN's
    attention.
    """
    wanted = deployment.spec.device
    if wanted == "cuda" and not torch.cuda.is_available():
        raise Unavailable(f"device is cuda, but torch {torch.__version__} sees no GPU; use cpu")
    # cuDNN's attention plans anew for each length, which makes decoding several times as slow.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return "cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu"


def media_features(deployment: Deployment) -> set[str]:
    """Return the features of requests with files that the deployment's model has here."""
    if deployment.shape.takes_audio:
        return {"audio", "media_prefix"}
    return {"images", "media_prefix"} if deployment.shape.takes_images else set()


def engine_info(deployment: Deployment, device: str, **fields: Any) -> EngineInfo:
    """Return an `EngineInfo` with the device's name, the library versions and `fields`."""
    versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    return EngineInfo(
        backend="transformers",
        device=torch.cuda.get_device_name() if device == "cuda" else "cpu",
        end_ids=deployment.shape.end_ids,
        versions=versions,
        **fields,
    )


def load_config(folder: str, trust_remote_code: bool) -> Any:
    """Return the transformers config of the model in `folder`, or raise Unsupported."""
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, KeyError) as error:
        # Some models have a type but no code of their own, and name the architecture that they are.
        with suppress(OSError, ValueError, LookupError, AttributeError, TypeError):
            stored, _ = transformers.PretrainedConfig.get_config_dict(folder)
            model_type = stored.pop("model_type")
            if model_type not in transformers.CONFIG_MAPPING and "auto_map" not in stored:
                return getattr(transformers, stored["architectures"][0]).config_class(**stored)
        raise Unsupported(
            f"transformers {transformers.__version__} cannot run the model in {folder}: "
            f"{str(error).splitlines()[0]}\nUpgrade transformers, set trust_remote_code if the "
            "model brings its own code, or record from an engine that you trust (oracle: engine)"
        ) from error


def model_class(config: Any, with_vision: bool = False) -> Any:
    """Return the transformers auto class that generates text for a config, or raise Unsupported.

    Some families also have a class without their vision tower, which serves unless `with_vision`.
    """
    if with_vision and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if config.model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq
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
    deployment: Deployment,
    config_folder: str,
    dtype: str,
    place: Any = torch.asarray,
    **options: Any,
) -> Any:
    """Load the deployment's quantised weights, dequantised to `dtype`, as an ordinary model.

    The config comes from `config_folder`. Each tensor goes through `place`, which may move it to
    disk. `options` are for `from_pretrained`.
    """
    folder, trust_remote_code = deployment.weights_dir, deployment.spec.trust_remote_code
    config = load_config(config_folder, trust_remote_code)
    # Some exporters untie the head, to rotate or quantise it.
    tied = getattr(load_config(folder, trust_remote_code), "tie_word_embeddings", False)
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
        section.tie_word_embeddings = tied
    export = quantised_weights(deployment)
    original_format = deployment.original.stored
    # The tensors are named and stacked as the original's are, if that can be read.
    original = (
        export if original_format.unknown else Checkpoint(deployment.model_dir, original_format)
    )
    state = {name: place(tensor) for name, tensor in export.state(original, getattr(torch, dtype))}
    options["with_vision"] = deployment.shape.takes_images
    return load_model(folder, dtype, trust_remote_code, config=config, state_dict=state, **options)


def load_model(
    folder: str,
    dtype: str,
    trust_remote_code: bool = False,
    *,
    loader: Any = None,
    with_vision: bool = False,
    unused: tuple[str, ...] = (),
    **options: Any,
) -> Any:
    """Load the model in `folder` for inference in `dtype`. Raise ConfigError if it lacks weights.

    `options` are for `from_pretrained`. A `state_dict` among them replaces the folder's weights.
    `loader` is the auto class, by default the one that generates text, `with_vision` or not.
    Weights whose names begin with one of `unused` may be missing.
    """
    transformers.logging.disable_progress_bar()
    config = options["config"] = options.get("config") or load_config(folder, trust_remote_code)
    loader = loader or model_class(config, with_vision)
    if "state_dict" in options:
        # An auto class wants a folder, and would read the weights there.
        with torch.device("meta"):
            loader = type(loader.from_config(config, trust_remote_code=trust_remote_code))
    with reporting_damage(folder):
        model, report = loader.from_pretrained(
            None if "state_dict" in options else folder,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **{DTYPE_ARGUMENT: getattr(torch, dtype)},
            **options,
        )
    missing = [name for name in report["missing_keys"] if not name.startswith(unused)]
    # transformers would go on with random values in their place.
    if missing and "distributed_config" not in options:
        raise ConfigError(
            f"the checkpoint in {folder} lacks {len(missing)} weights, such as "
            f"{min(missing)}; fetch or export it again"
        )
    model.eval().requires_grad_(False)
    for linear in (module for module in model.modules() if type(module) in anatomy.LINEARS):
        is_plain = type(linear.weight) is torch.nn.Parameter and "forward" not in vars(linear)
        if is_plain and linear.weight.is_cpu:
            linear.forward = functools.partial(products.in_one_sum, linear)
    if "distributed_config" in options:
        _repair_pipeline_stage(model)
    return model


def _repair_pipeline_stage(model: Any) -> None:
    """Work around two bugs of transformers in this rank's stage of a pipeline-parallel model.

    The layers of other stages get blank KV cache entries, and only the last stage keeps the final
    norm.
    """
    layers = anatomy.decoder_layers(model)
    for index, layer in enumerate(layers):
        if isinstance(layer, torch.nn.Identity):
            hook = functools.partial(_fill_blank_cache, index)
            layer.register_forward_pre_hook(hook, with_kwargs=True)
    if isinstance(layers[-1], torch.nn.Identity):
        # transformers takes the final norm off an earlier stage only if it is named `norm`.
        plan = list(model.config.base_model_pp_plan)
        for name in plan[plan.index("layers") + 1 :]:
            setattr(model.base_model, name, torch.nn.Identity())


def _fill_blank_cache(index: int, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Add a blank KV cache entry for each token, as the pre-hook of another stage's layer `index`.

    transformers sizes the attention mask by the first layer's cache. Later stages never fill it,
    and would decode a padded batch under the wrong mask.
    """
    # Models pass the cache under several names.
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, transformers.Cache):
            blank = args[0].new_zeros(len(args[0]), 1, args[0].shape[1], 1)
            argument.update(blank, blank, index)
