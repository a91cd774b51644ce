"""Seeded random weights for a config.json, so that an architecture can be tested with no download.

An engine's own dummy weights cannot be given to the oracle, and are so small that every
distribution is flat and no fault shows. These are real files, scaled so that attention picks out
positions, every layer matters and the model has clear favourites.
"""

from __future__ import annotations

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ...core.errors import Unsupported
from . import anatomy, loading, recurrence
from .cutting import cut

# The spread of the logits. At 1 they would be nearly flat over a large vocabulary.
_LOGIT_SPREAD = 4.0


def synthesize(source: str, layers: int | None, trust_remote_code: bool, folder: str) -> None:
    stored = json.loads((Path(source) / "config.json").read_text(encoding="utf-8-sig"))
    stored.pop("quantization_config", None)
    loaded = loading.load_config(source, trust_remote_code).get_text_config()
    if layers:
        cut(stored.get("text_config", stored), loaded.to_dict(), layers)
    text = json.dumps(stored, indent=2)
    (Path(folder) / "config.json").write_text(text)
    config = loading.load_config(folder, trust_remote_code)
    model = _empty_model(config, trust_remote_code)
    _fill(model)
    model.save_pretrained(folder, max_shard_size="5GB")
    # The user's own text, which an older transformers or engine can read too.
    (Path(folder) / "config.json").write_text(text)
    (Path(folder) / "generation_config.json").unlink(missing_ok=True)
    _write_tokenizer(folder, config.get_text_config())


def _empty_model(config: Any, trust_remote_code: bool) -> Any:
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
    head, config = model.get_output_embeddings().weight, model.config.get_text_config()
    spreads = {
        part.weight: anatomy.matrix(part).shape[1] ** -0.5 for part in anatomy.linears(model)
    }
    spreads |= {m.weight: 1.0 for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    gain = (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)
    if getattr(
        config, "scale_decoder_outputs", config.model_type == "t5" and config.tie_word_embeddings
    ):
        gain = head.shape[1] ** -0.5
    spreads[head] = _LOGIT_SPREAD / head.shape[1] ** 0.5 / gain
    norms = {m.weight: _unit(m) for m in model.modules() if _is_norm(m)}
    stored = model.state_dict(keep_vars=True)
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in stored]
    drawn = []
    for name, weight in (*model.named_parameters(), *buffers):
        if not weight.is_floating_point():
            _deal(weight, name, config)
        elif weight in spreads or (weight.ndim > 1 and "bias" not in name):
            # Releases rename the head.
            spread = spreads.get(weight, weight.shape[-1] ** -0.5)
            drawn.append((weight.data, "head" if weight is head else name, 0.0, spread))
        else:
            drawn.append((weight.data, name, norms.get(weight, float("bias" not in name)), 0.1))
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(lambda given: _draw(*given), drawn))
    recurrence.set_decay_rates(model)
    table = model.get_input_embeddings()
    scaled = hasattr(table, "embed_scale") or getattr(config, "embedding_multiplier", 1) != 1
    if table.weight is head and (scaled or gain != 1 or "gemma" in config.model_type):
        # A token's own embedding would outweigh all else, and the head would find it again.
        decoder = model.get_decoder()
        for norm in [part for part in decoder.children() if _is_norm(part)][:1]:
            norm.weight.data[::2] = 2 * (norms[norm.weight] - 1) - norm.weight.data[::2]


def _is_norm(module: Any) -> bool:
    weight = getattr(module, "weight", None)
    return "Norm" in type(module).__name__ and weight is not None and weight.ndim == 1


def _unit(norm: Any) -> float:
    """The weight that changes nothing: some families' norms multiply by 1 plus theirs."""
    for weight in norm.parameters():
        weight.data.zero_()
    with suppress(TypeError, ValueError, RuntimeError, IndexError, AttributeError):
        return float(not norm(torch.ones_like(norm.weight)[None]).any())
    return 1.0


def _deal(table: Any, name: str, config: Any) -> None:
    """Where a model routes by token, each row of its table has different experts."""
    experts = getattr(config, "num_local_experts", None) or getattr(config, "n_routed_experts", 0)
    table.zero_()
    if table.ndim == 2 and experts >= table.shape[1]:
        keys = np.random.PCG64(zlib.crc32(name.encode())).random_raw((len(table), experts))
        table.copy_(torch.from_numpy(keys.argsort(1)[:, : table.shape[1]]))


def _draw(weight: Any, name: str, mean: float, spread: float) -> None:
    """Uniform values from raw PCG64 bits, which numpy keeps the same on every release and CPU."""
    source = np.random.PCG64(zlib.crc32(name.encode()))
    for part in weight.view(-1).split(1 << 24):
        bits = source.random_raw((len(part) + 3) // 4).view(np.int16)[: len(part)]
        step = np.float32(spread * 3**0.5 / 32768)
        part.copy_(torch.from_numpy(bits.astype(np.float32) * step + np.float32(mean)))


def _write_tokenizer(folder: str, config: Any) -> None:
    """One token a byte. Larger ids stand for no text, which random weights have none of anyway."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    if config.vocab_size < 257:
        raise Unsupported(f"vocab_size is {config.vocab_size}; no_weights needs at least 257")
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
