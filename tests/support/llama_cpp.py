"""SmolLM2 and pythia-14m as GGUF files, and a real llama.cpp server for them."""

import dataclasses
import json
import shutil
from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import safetensors

from pytest_trtllm.core.spec import short_name

from . import models

TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "float16": gguf.GGMLQuantizationType.F16,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
    "q8_0": gguf.GGMLQuantizationType.Q8_0,
}
_KINDS = gguf.TokenType


class Conversion(NamedTuple):
    """How a model type is written: llama.cpp's names for it, and the function for its tensors."""

    architecture: gguf.MODEL_ARCH
    pre_tokenizer: str
    convert: Callable


def server_command(*extra, slots=4):
    """Slots of 1,024 tokens each, on one thread."""
    program = shutil.which("llama-server") or pytest.skip("llama-server is not on PATH")
    place = ["--model", "{checkpoint}", "--host", "127.0.0.1", "--port", "{port}"]
    sizes = ["--ctx-size", str(1024 * slots), "--parallel", str(slots), "--threads", "1"]
    return [program, *place, *sizes, *extra]


def write_gguf(model_dir, path, kind, layers=None, wrong_rope=False, conversions=None):
    """Convert a Llama, a GPT-NeoX, or a model whose type is a key of `conversions`.

    With `wrong_rope`, RoPE rotates the wrong pairs of rows.
    """
    config = json.loads((model_dir / "config.json").read_text())
    layers = layers or config["num_hidden_layers"]
    architecture, pre_tokenizer, convert = (conversions or _CONVERSIONS)[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(layers)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    _add_tokenizer(writer, model_dir, config["vocab_size"], pre_tokenizer)

    names = gguf.get_tensor_name_map(architecture, layers)
    for name, weight in convert(writer, config, _weights(model_dir), wrong_rope):
        # llama.cpp takes vectors and convolutions only in float32.
        stored = TYPES[kind if weight.ndim >= 2 and "conv1d" not in name else "float32"]
        # The layers that were cut off have no name.
        if target := names.get_name(name, try_suffixes=(".weight", ".bias")):
            writer.add_tensor(target, gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_llama(writer, config, weights, wrong_rope):
    """Write a Llama's own settings, and yield its tensors in llama.cpp's layout."""
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in weights:
        if not wrong_rope and name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates row i of a head with row i + half; llama.cpp, neighbouring rows.
            halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        yield name, weight


def _convert_gpt_neox(writer, config, weights, wrong_rope):
    """Write a GPT-NeoX's own settings, and yield its tensors in llama.cpp's layout."""
    heads = config["num_attention_heads"]
    head_dim = config["hidden_size"] // heads
    rotated_rows = int(config["rotary_pct"] * head_dim)
    writer.add_rope_dimension_count(rotated_rows)
    writer.add_parallel_residual(config["use_parallel_residual"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    for name, weight in weights:
        if "query_key_value" in name:
            # transformers keeps each head's query, key and value together; llama.cpp, all queries.
            parts = weight.reshape(heads, 3, head_dim, -1).swapaxes(0, 1).copy()
            if wrong_rope:
                # This is the permutation that a Llama needs, and that a GPT-NeoX must not get.
                order = np.arange(rotated_rows).reshape(2, -1).T.ravel()
                parts[:2, :, :rotated_rows] = parts[:2, :, order]
            weight = parts.reshape(weight.shape)
        yield name, weight


_CONVERSIONS = {
    "llama": Conversion(gguf.MODEL_ARCH.LLAMA, "smollm", convert_llama),
    "gpt_neox": Conversion(gguf.MODEL_ARCH.GPTNEOX, "olmo", _convert_gpt_neox),
}


def _weights(model_dir):
    """Yield the tensors in float32, without the seconds that importing torch takes."""
    for name, tensor in safetensors.deserialize((model_dir / "model.safetensors").read_bytes()):
        if tensor["dtype"] == "BF16":
            bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
            values = bits.view(np.float32)
        else:
            assert tensor["dtype"] == "F16"
            values = np.frombuffer(tensor["data"], np.float16).astype(np.float32)
        yield name, values.reshape(tensor["shape"])


def _add_tokenizer(writer, model_dir, vocab_size, pre_tokenizer):
    """Write the model's BPE tokenizer, with unused tokens for the embedding's spare rows."""
    tokenizer = json.loads((model_dir / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = [f"[PAD{token_id}]" for token_id in range(vocab_size)]
    kinds = [_KINDS.UNUSED] * vocab_size
    for token, token_id in tokenizer["model"]["vocab"].items():
        tokens[token_id], kinds[token_id] = token, _KINDS.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = _KINDS.CONTROL if added["special"] else _KINDS.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(model_dir, load_merges=True).add_to_gguf(writer, quiet=True)


def gguf_of(model, kind, tmp_path_factory, wrong_rope=False):
    """Return the path of one of the pinned models as a GGUF file, written once a session."""
    name = f"{short_name(model)}-{kind}{'-wrong-rope' if wrong_rope else ''}.gguf"
    path = tmp_path_factory.getbasetemp() / name
    if not path.exists():
        write_gguf(models.folder(model), path, kind, wrong_rope=wrong_rope)
    return path


@pytest.fixture(scope="session")
def llama_deployment(smollm, tmp_path_factory):
    """SmolLM2 behind a server that OpenAIBackend starts and its `close` stops.

    Float32 weights run three times as fast here, and the KV cache keeps the precision float16.
    """
    command = server_command()
    weights = str(gguf_of(models.SMOLLM, "float32", tmp_path_factory))
    fields = {"checkpoint": weights, "backend": "openai", "dtype": "float16", "server": command}
    return dataclasses.replace(models.deployment(smollm, **fields), weights_dir=weights)
