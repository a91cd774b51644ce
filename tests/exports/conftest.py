"""Exports by ModelOpt, llmcompressor and AutoRound: of SmolLM2's first two layers, of pythia-14m,
and of small mixtures of experts with random weights.
"""

import pytest
import torch
import transformers

from pytest_trtllm.store.files import lock
from tests.support import exports

OF_SMOLLM = """
    modelopt-fp8 modelopt-fp8-channel modelopt-fp8-block modelopt-nvfp4 modelopt-int4-awq
    modelopt-int8-smoothquant modelopt-mixed llmcompressor-fp8 llmcompressor-fp8-dynamic
    llmcompressor-fp8-block llmcompressor-int8-smoothquant llmcompressor-int4
    llmcompressor-int4-gptq llmcompressor-int4-awq llmcompressor-int4-rotated llmcompressor-nvfp4
    llmcompressor-mxfp4 llmcompressor-mixed autoround-gptq autoround-awq
""".split()  # noqa: SIM905
OF_PYTHIA = ["llmcompressor-int4", "llmcompressor-fp8", "autoround-fp8-block"]
OF_MIXTURES = ["modelopt-fp8", "modelopt-nvfp4", "llmcompressor-int4"]
MIXTURES = ["mixtral", "granitemoe", "gpt_oss"]
_SIZES = {
    "vocab_size": 49152, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "num_local_experts": 4,
    "num_experts_per_tok": 2, "initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def _original(name, smollm):
    auto = transformers.AutoModelForCausalLM
    if name == "smollm":
        return auto.from_pretrained(smollm, num_hidden_layers=2)
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(name, **_SIZES)).bfloat16()


@pytest.fixture(scope="session")
def originals(smollm, pythia):
    folders = {name: exports.TOOLS / "originals" / name for name in ("smollm", *MIXTURES)}
    with lock(exports.TOOLS.with_suffix(".lock")):
        for name, folder in folders.items():
            if not (folder / "tokenizer.json").exists():
                _original(name, smollm).save_pretrained(folder)
                transformers.AutoTokenizer.from_pretrained(smollm).save_pretrained(folder)
    return folders | {"pythia": pythia}


@pytest.fixture(scope="session")
def exported(originals):
    """By model and recipe."""
    recipes = {"smollm": OF_SMOLLM, "pythia": OF_PYTHIA} | dict.fromkeys(MIXTURES, OF_MIXTURES)
    return exports.made({m: (originals[m], recipes[m]) for m in recipes}, "--samples=3")
