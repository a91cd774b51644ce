import functools
import json

import pytest

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_PLAIN = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
FAMILIES = {
    "llama": _LLAMA,
    "phi3": _LLAMA,
    "gpt_neox": {**_PLAIN, "intermediate_size": 48},
    "falcon": {**_PLAIN, "multi_query": True},
    "opt": {**_PLAIN, "ffn_dim": 48, "word_embed_proj_dim": 32},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "t5": {
        **{"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
        **{"is_encoder_decoder": True, "decoder_start_token_id": 0},
    },
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is the folder of a small model with seeded weights in bfloat16."""
    from pytest_trtllm.backends.transformers.synthetic import synthesize

    @functools.cache
    def made(family):
        source, folder = tmp_path_factory.mktemp("config"), tmp_path_factory.mktemp(family)
        tokens = {"vocab_size": 260, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 0}
        config = {"model_type": family, **FAMILIES[family], **tokens}
        (source / "config.json").write_text(json.dumps(config))
        synthesize(str(source), None, False, str(folder))
        return folder

    return made
