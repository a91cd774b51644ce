"""Write pythia-14m as a GGUF file: python -m benchmarks.parity.neox_gguf FILE float32|float16"""

import json
import sys

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support import models
from tests.support.llama_cpp import TYPES


def write(path, kind):
    """Write the model with its matrices in `kind`. Its tokenizer is good only for token ids."""
    folder = models.folder(models.PYTHIA)
    config = json.loads((folder / "config.json").read_text())
    width, heads = config["hidden_size"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "gptneox")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_rope_dimension_count(int(config["rotary_pct"] * width // heads))
    writer.add_head_count(heads)
    writer.add_parallel_residual(config["use_parallel_residual"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("olmo")
    writer.add_token_list([texts.get(n, f"[PAD{n}]") for n in range(config["vocab_size"])])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPTNEOX, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if "query_key_value" in name:
            # transformers has each head's query, key and value together; llama.cpp, all queries.
            weight = weight.reshape(heads, 3, -1).swapaxes(0, 1).reshape(weight.shape)
        stored = TYPES[kind if weight.ndim == 2 else "float32"]
        if target := names.get_name(name, try_suffixes=(".weight", ".bias")):
            values = gguf.quantize(weight.astype(np.float32), stored)
            writer.add_tensor(target, values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(*sys.argv[1:])
