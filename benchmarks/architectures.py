"""Tiny versions of the architectures that transformers and TensorRT-LLM's support matrix share.

python -m benchmarks.architectures [--device cuda] [--jobs N] [--self-check] [CLASS ...]

Each is transformers' default config with small sizes, cut with `layers`, and with random weights.
With --self-check, only the oracle's checks of itself run, and the exit status is 1 if they refuse
any architecture. Each row then gives how far each way to compute is from a plain forward pass.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

# Those that generate text, in docs/source/models/supported-models.md at commit 00458fc.
CAUSAL = """Afmoe Cohere2 DeepseekV3 DeepseekV32 DeepseekV4 DeepseekV41 Exaone4 ExaoneMoe Gemma3
    Glm4Moe GlmMoeDsa GptOss KimiLinear Laguna Llama Mistral Mixtral Nemotron NemotronH Phi3 Qwen2
    Qwen3 Qwen3Moe Qwen3Next Qwen3_5Moe Qwen4Exp"""
CONDITIONAL = """Bart MBart T5 Cosmos3Omni Cosmos3Edge DeepseekV41 Exaone4_5_ Gemma3 Gemma4
    Gemma4Unified Glm5Next Kimi_K25 KimiK3 Llama4 LlavaNext MiniCPMV4_6 MiniMaxM3Sparse Mistral3
    Mllama Qwen2VL Qwen2_5_VL Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe Qwen4Exp Step3p7"""
LISTED = [
    *(f"{name}ForCausalLM" for name in CAUSAL.split()),
    *(f"{name}ForConditionalGeneration" for name in CONDITIONAL.split()),
]
# By the end of its name, what each size becomes.
SIZES = {
    r"vocab_size.*": 512, r"hidden_size|d_model|embed_dim|projection_dim": 128,
    r"intermediate_size.*|ffn_dim|d_ff": 128, r"attention_heads|num_heads|n_heads": 2,
    r"key_value_heads": 2, r"routed_experts|local_experts|num_experts": 8,
    r"experts_per_tok(en)?|top_k_experts": 2, r"n_groups?|topk_group|o_groups|expert_group": 1,
    r"lora_rank|hidden_size_per_layer_input": 32, r"_token_(id|index)": 256, r"ssm_state_size": 16,
    r"^chunk_size": 32, r"value_heads|key_heads": 2,
}  # fmt: skip
# Defaults that a published model would give, and that transformers cannot run without.
UNSET = {
    "num_key_value_heads": 2, "sliding_window": 128, "indexer_n_heads": 2, "indexer_kv_heads": 1,
    "indexer_head_dim": 256, "indexer_budget": 32, "indexer_compress_ratio": 4,
}  # fmt: skip
FAULTS = ("skipped-feed-forward", "attention-scale", "int4-weights")


def shrunk(config, tower=False):
    """Head sizes stay, as RoPE's settings hang on them."""
    found = config | {name: UNSET[name] for name in UNSET if config.get(name, 0) is None}
    for name, value in config.items():
        size = next((n for end, n in SIZES.items() if re.search(f"({end})$", name)), None)
        if isinstance(value, dict) and name.endswith("_config") and name != "per_layer_config":
            found[name] = shrunk(value, tower or name != "text_config")
        elif size and type(value) is int and value > 0:
            found[name] = min(value, size) if "token" in name and value < 256 else size
        elif size and "token" in name and isinstance(value, list):
            found[name] = [size]
        elif tower and name in ("num_hidden_layers", "depth") and "layer_types" not in config:
            found[name] = 2
    if not tower and config.get("num_attention_heads") and not config.get("head_dim"):
        width = config["hidden_size"] // config["num_attention_heads"]
        found["hidden_size"] = max(128, width // 32 * 64)
    if config.get("is_encoder_decoder"):
        found["decoder_start_token_id"] = 0
    return found


def made(name, folder):
    import transformers

    from pytest_trtllm.backends.transformers.synthetic import synthesize
    from pytest_trtllm.core.errors import ConfigError

    config = shrunk(getattr(transformers, name).config_class().to_dict())
    for part in ("source", "model"):
        (folder / part).mkdir()
    (folder / "source/config.json").write_text(json.dumps(config | {"architectures": [name]}))
    for layers in range(3, 9):
        try:
            synthesize(str(folder / "source"), layers, False, str(folder / "model"))
        except ConfigError as error:
            if "one layer of each kind" not in str(error):
                raise
        else:
            return folder / "model", layers


def row(device, name):
    import torch
    import transformers

    from pytest_trtllm.backends.oracle import backend as oracle
    from pytest_trtllm.backends.transformers import anatomy
    from pytest_trtllm.core.errors import TrtllmError
    from pytest_trtllm.tasks import suites
    from tests.support.bench import Bench

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    cells = [name]
    try:
        with tempfile.TemporaryDirectory() as folder:
            model, layers = made(name, Path(folder))
            [task] = suites.tasks("drift", {}, Path())
            fields = {"dtype": "bfloat16", "device": device, "no_weights": True}
            bench = Bench(model, task, dtypes=["bfloat16"], **fields)
            cells += [str(layers), "yes"]
            healthy = bench.judge(engine := bench.engine())
            cells.append("yes" if healthy.status == "passed" else f"**{healthy.summary}**")
            layer = anatomy.decoder_layers(engine.engine.model)[1]
            with layer.register_forward_hook(oracle.skip_layer):
                cells.append(_caught(bench.judge(engine)))
            cells += [_planted(bench, fault) for fault in FAULTS]
    except TrtllmError as error:
        cells.append(f"refused: {str(error).splitlines()[0][:200]}")
    except Exception as error:
        traceback.print_exc(limit=-4)
        cells.append(f"**{type(error).__name__}: {str(error)[:200]!r}**")
    return f"| {' | '.join(cells)} |"


def self_check_row(device, name):
    import torch
    import transformers

    from pytest_trtllm.backends.oracle.backend import OracleBackend
    from pytest_trtllm.backends.oracle.self_check import computation
    from tests.support.models import deployment

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    try:
        with tempfile.TemporaryDirectory() as folder:
            model, _ = made(name, Path(folder))
            oracle = OracleBackend(deployment(model, device=device))
            refusal = oracle.check_itself()
            distances = computation.distances(*oracle._loaded, oracle.deployment.shape, seed=0)
    except Exception as error:
        traceback.print_exc(limit=-4)
        return f"| {name} | **{type(error).__name__}: {str(error)[:200]!r}** |"
    cells = [f"{way} {distance:.1e}" for way, distance in distances.items()]
    return f"| {name} | {f'**{refusal}**' if refusal else 'accepted'} | {' | '.join(cells)} |"


def _caught(verdict):
    return "caught" if verdict.status == "regression" else "**missed**"


def _planted(bench, fault):
    from pytest_trtllm.core.errors import Unsupported

    try:
        return _caught(bench.verdict(fault))
    except Unsupported:
        return "-"


def main():
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=LISTED)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--self-check", action="store_true")
    given = parser.parse_args()
    names = [name for name in given.names if hasattr(transformers, name)]
    print(f"transformers {transformers.__version__} lacks {sorted({*given.names} - {*names})}")
    lines = []
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        for line in pool.map(
            partial(self_check_row if given.self_check else row, given.device), names
        ):
            print(line, flush=True)
            lines.append(line)
    if given.self_check and any("**" in line for line in lines):
        sys.exit(1)


if __name__ == "__main__":
    main()
