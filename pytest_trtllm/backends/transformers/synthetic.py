"""Seeded random weights for a config.json, so that an architecture can be tested with no download.

An engine's own dummy weights cannot be given to the oracle, and are so small that every
distribution is flat and no fault shows. These are real files, scaled so that attention picks out
positions, every layer matters and the model has clear favourites.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from ...core.errors import Unsupported
from . import anatomy, loading, recurrence
from .cutting import cut

# The standard deviation of the logits. At 1 they would be nearly flat over a large vocabulary.
_LOGIT_STD = 4.0
# The standard deviation of biases, norm weights and other vectors.
_VECTOR_STD = 0.1
# Random values are drawn this many at a time, which stay in the CPU's cache. A multiple of four
# wastes no draw, so the values do not depend on it.
_CHUNK_VALUES = 1 << 18
# Older releases of safetensors copy a shard in order to write it, so only so many are in progress.
_WRITING_THREADS = 4
# One token for each byte, and an end token.
_MIN_VOCABULARY = 257


def synthesize(source: str, layers: int | None, trust_remote_code: bool, folder: str) -> None:
    """Write a model with seeded random weights and a byte tokenizer into `folder`.

    Its config is the one in the folder `source`, unquantised, and cut down to `layers` if given.
    """
    stored = json.loads((Path(source) / "config.json").read_text(encoding="utf-8-sig"))
    stored.pop("quantization_config", None)
    loaded = loading.load_config(source, trust_remote_code).get_text_config()
    if layers:
        cut(stored.get("text_config", stored), loaded.to_dict(), layers)
    config_text = json.dumps(stored, indent=2)
    (Path(folder) / "config.json").write_text(config_text)
    config = loading.load_config(folder, trust_remote_code)
    model = _empty_model(config, trust_remote_code)
    _fill(model)
    _save(model, folder)
    # Saving rewrote the config. An older transformers or engine can read the user's own spelling.
    (Path(folder) / "config.json").write_text(config_text)
    (Path(folder) / "generation_config.json").unlink(missing_ok=True)
    _write_tokenizer(folder, config.get_text_config())


def _save(model: Any, folder: str) -> None:
    """Save the model as transformers does, byte for byte, but write its shards side by side."""
    writes = []

    def write_later(tensors: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        """Start writing one shard in another thread."""
        writes.append(threads.submit(save_file, dict(tensors), *args, **kwargs))

    with (
        ThreadPoolExecutor(_WRITING_THREADS) as threads,
        patch("transformers.modeling_utils.safe_save_file", write_later, create=True),
    ):
        model.save_pretrained(folder, max_shard_size="5GB")
    for write in writes:
        write.result()


def _empty_model(config: Any, trust_remote_code: bool) -> Any:
    """Return the config's model on the CPU in bfloat16, with uninitialised weights."""
    # bfloat16 values of this size are exact in float16 too, bar the very smallest.
    options = {loading.DTYPE_ARGUMENT: torch.bfloat16, "trust_remote_code": trust_remote_code}
    try:
        with torch.device("meta"):
            model = loading.model_class(config).from_config(config, **options)
    except ValueError as error:
        raise Unsupported(
            f"transformers {transformers.__version__} cannot build the model type "
            f"{config.model_type!r}: {str(error).splitlines()[0]}"
        ) from error
    model.to_empty(device="cpu")
    model.tie_weights()
    return model


def _fill(model: Any) -> None:
    """Give every stored tensor of the model random values, which are seeded by the tensor's name.

    A matrix is scaled to preserve the size of its input, and the head to give logits with clear
    favourites.
    """
    head = model.get_output_embeddings().weight
    config = model.config.get_text_config()
    stds = {
        linear.weight: anatomy.matrix(linear).shape[1] ** -0.5 for linear in anatomy.linears(model)
    }
    stds |= {m.weight: 1.0 for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    logit_gain = _logit_gain(config, hidden_size=head.shape[1])
    stds[head] = _LOGIT_STD / head.shape[1] ** 0.5 / logit_gain
    neutral_weights = {m.weight: _neutral_weight(m) for m in model.modules() if _is_norm(m)}
    stored = model.state_dict(keep_vars=True)
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in stored]
    draws = []
    for name, weight in (*model.named_parameters(), *buffers):
        if not weight.is_floating_point():
            _fill_routing_table(weight, name, config)
        elif weight in stds or (weight.ndim > 1 and "bias" not in name):
            # Releases rename the head, so it is seeded by a fixed name.
            seed_name = "head" if weight is head else name
            draws.append((weight.data, seed_name, 0.0, stds.get(weight, weight.shape[-1] ** -0.5)))
        else:
            mean = neutral_weights.get(weight, 0.0 if "bias" in name else 1.0)
            draws.append((weight.data, name, mean, _VECTOR_STD))
    _fill_all(draws)
    recurrence.set_decay_rates(model)
    embeddings = model.get_input_embeddings()
    is_scaled = (
        hasattr(embeddings, "embed_scale")
        or getattr(config, "embedding_multiplier", 1) != 1
        or logit_gain != 1
        or "gemma" in config.model_type
    )
    if embeddings.weight is head and is_scaled:
        _negate_half_of_final_norm(model, neutral_weights)


def _fill_all(draws: Sequence[tuple[Any, str, float, float]]) -> None:
    """Call `_fill_uniform` with each tuple of arguments, on as many threads as torch may use."""
    count = torch.get_num_threads()
    largest_first = sorted(draws, key=lambda draw: -draw[0].numel())
    # Otherwise each of these threads would start as many of torch's.
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(lambda arguments: _fill_uniform(*arguments), largest_first))
    finally:
        torch.set_num_threads(count)


def _logit_gain(config: Any, hidden_size: int) -> float:
    """Return the factor by which the model's own code scales its logits, which is 1 for most."""
    is_tied_t5 = config.model_type == "t5" and config.tie_word_embeddings
    if getattr(config, "scale_decoder_outputs", is_tied_t5):
        return hidden_size**-0.5
    return (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)


def _negate_half_of_final_norm(model: Any, neutral_weights: Mapping[Any, float]) -> None:
    """Negate the gain of every second channel of the decoder's final norm, if it has one.

    With tied and scaled embeddings, a token's own embedding would otherwise outweigh all else, and
    the head would predict it again. `neutral_weights` has each norm's weight for a gain of 1.
    """
    norm = next(filter(_is_norm, model.get_decoder().children()), None)
    if norm is not None:
        norm.weight.data[::2] = 2 * (neutral_weights[norm.weight] - 1) - norm.weight.data[::2]


def _is_norm(module: Any) -> bool:
    """Return whether a module is a normalisation layer with a weight vector."""
    weight = getattr(module, "weight", None)
    return "Norm" in type(module).__name__ and weight is not None and weight.ndim == 1


def _neutral_weight(norm: Any) -> float:
    """Return the weight that gives a norm a gain of 1: 0 if it multiplies by 1 plus it, else 1.

    To find out, this zeroes the norm's parameters and runs it.
    """
    for weight in norm.parameters():
        weight.data.zero_()
    with suppress(TypeError, ValueError, RuntimeError, IndexError, AttributeError):
        if norm(torch.ones_like(norm.weight)[None]).any():
            return 0.0
    return 1.0


def _fill_routing_table(table: Any, name: str, config: Any) -> None:
    """Fill a table that routes by token id with distinct random experts in each row.

    Any other integer tensor is zeroed.
    """
    experts = getattr(config, "num_local_experts", None) or getattr(config, "n_routed_experts", 0)
    table.zero_()
    if table.ndim == 2 and experts >= table.shape[1]:
        keys = np.random.PCG64(zlib.crc32(name.encode())).random_raw((len(table), experts))
        table.copy_(torch.from_numpy(keys.argsort(1)[:, : table.shape[1]]))


def _fill_uniform(weight: Any, name: str, mean: float, std: float) -> None:
    """Fill a tensor with uniform values of this mean and standard deviation, seeded by `name`.

    They come from raw PCG64 bits, which numpy keeps the same on every release and CPU.
    """
    generator = np.random.PCG64(zlib.crc32(name.encode()))
    step = np.float32(std * 3**0.5 / 2**15)
    for chunk in weight.view(-1).split(_CHUNK_VALUES):
        # Each 64-bit draw gives four values.
        integers = generator.random_raw((len(chunk) + 3) // 4).view(np.int16)[: len(chunk)]
        values = integers.astype(np.float32)
        values *= step
        values += np.float32(mean)
        chunk.copy_(torch.from_numpy(values))


def _write_tokenizer(folder: str, config: Any) -> None:
    """Write a tokenizer with one token for each byte, an end token and a chat template.

    Larger ids decode to no text, which does no harm, as random weights write none that has meaning.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    if config.vocab_size < _MIN_VOCABULARY:
        raise Unsupported(
            f"vocab_size is {config.vocab_size}; no_weights needs at least {_MIN_VOCABULARY}"
        )
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|end|>"]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    }
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(settings))
