"""SmolLM2 as GGUF files, and a real llama.cpp server for them."""

import dataclasses
import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors

from . import models

TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "float16": gguf.GGMLQuantizationType.F16,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
    "q8_0": gguf.GGMLQuantizationType.Q8_0,
}
_KINDS = gguf.TokenType


def server_command(*extra, slots=4):
    """Slots of 1,024 tokens each, on one thread."""
    program = shutil.which("llama-server") or pytest.skip("llama-server is not on PATH")
    place = ["--model", "{checkpoint}", "--host", "127.0.0.1", "--port", "{port}"]
    sizes = ["--ctx-size", str(1024 * slots), "--parallel", str(slots), "--threads", "1"]
    return [program, *place, *sizes, *extra]


def write_gguf(model_dir, path, kind, permute=True, layers=None):
    config = json.loads((model_dir / "config.json").read_text())
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, model_dir)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in _weights(model_dir):
        if permute and name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates row i of a head with row i + half; llama.cpp, neighbouring rows.
            halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        stored = TYPES[kind if weight.ndim == 2 else "float32"]
        # The layers that were cut off have no name.
        if target := names.get_name(name, try_suffixes=(".weight",)):
            writer.add_tensor(target, gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(model_dir):
    """In float32, widened from bfloat16 without the seconds that importing torch takes."""
    for name, tensor in safetensors.deserialize((model_dir / "model.safetensors").read_bytes()):
        assert tensor["dtype"] == "BF16"
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        yield name, bits.view(np.float32).reshape(tensor["shape"])


def _add_tokenizer(writer, model_dir):
    tokenizer = json.loads((model_dir / "tokenizer.json").read_text(encoding="utf-8"))
    vocab = tokenizer["model"]["vocab"]
    tokens = sorted(vocab, key=vocab.get)
    kinds = {
        added["content"]: _KINDS.CONTROL if added["special"] else _KINDS.USER_DEFINED
        for added in tokenizer["added_tokens"]
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, _KINDS.NORMAL) for token in tokens])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(model_dir, load_merges=True).add_to_gguf(writer, quiet=True)


def smollm_gguf(tmp_path_factory, kind, permute=True):
    """The file is written once a session."""
    name = f"smollm2-{kind}{'' if permute else '-unpermuted'}.gguf"
    path = tmp_path_factory.getbasetemp() / name
    if not path.exists():
        write_gguf(models.folder(models.SMOLLM), path, kind, permute)
    return path


@pytest.fixture(scope="session")
def llama_deployment(smollm, tmp_path_factory):
    """SmolLM2 behind a server that OpenAIBackend starts and its `close` stops.

    Float32 weights run three times as fast here, and the KV cache keeps the precision float16.
    """
    command = server_command()
    weights = str(smollm_gguf(tmp_path_factory, "float32"))
    fields = {"checkpoint": weights, "backend": "openai", "dtype": "float16", "server": command}
    return dataclasses.replace(models.deployment(smollm, **fields), weights_dir=weights)
