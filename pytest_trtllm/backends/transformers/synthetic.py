"""Seeded random weights for a config.json, so that an architecture can be tested with no download.

An engine's own dummy weights cannot be given to the oracle, and are so small that every
distribution is flat and no fault shows. These are real files, scaled so that attention picks out
positions, every layer matters and the model has clear favourites.
"""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ...core.errors import Unsupported
from . import anatomy, loading

_LAYER_COUNTS = (
    "num_hidden_layers", "n_layer", "num_layers", "num_decoder_layers", "encoder_layers",
    "decoder_layers",
)  # fmt: skip
# The spread of the logits. At 1 they would be nearly flat over a large vocabulary.
_LOGIT_SPREAD = 4.0


def synthesize(source: str, layers: int | None, trust_remote_code: bool, folder: str) -> None:
    stored = json.loads((Path(source) / "config.json").read_text(encoding="utf-8-sig"))
    stored.pop("quantization_config", None)
    if layers:
        _cut(stored.get("text_config", stored), layers)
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


def _cut(config: dict[str, Any], layers: int) -> None:
    before = {config[name] for name in _LAYER_COUNTS if config.get(name)}
    for name, value in config.items():
        if name in _LAYER_COUNTS and value:
            config[name] = min(value, layers)
        elif "layer" in name and isinstance(value, list) and len(value) in before:
            config[name] = value[:layers]
    if config.get("first_k_dense_replace", 0) >= layers:
        config["first_k_dense_replace"] = layers - 1  # or no expert layer would be left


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
    for buffer in model.buffers():
        buffer.zero_()
    return model


def _fill(model: Any) -> None:
    head = model.get_output_embeddings().weight
    spreads = {
        part.weight: anatomy.matrix(part).shape[1] ** -0.5 for part in anatomy.linears(model)
    }
    spreads |= {m.weight: 1.0 for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    spreads[head] = _LOGIT_SPREAD / head.shape[1] ** 0.5
    for name, weight in model.named_parameters():
        if weight in spreads or (weight.ndim > 1 and "bias" not in name):
            mean, spread = 0.0, spreads.get(weight, weight.shape[-1] ** -0.5)
        else:
            mean, spread = float("bias" not in name), 0.1
        # Releases rename the head.
        _draw(weight.data, "head" if weight is head else name, mean, spread)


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
