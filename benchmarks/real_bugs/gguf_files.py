"""The conversion to GGUF of the two architectures whose llama.cpp bugs are in the benchmark."""

import re

import gguf
import numpy as np

from tests.support.llama_cpp import Conversion, convert_llama


def _convert_ministral3(writer, config, weights, wrong_rope):
    """Write a Ministral 3's own settings, and yield its tensors, which are those of a Llama."""
    rope = config["rope_parameters"]
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(rope["factor"])
    writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
    writer.add_rope_scaling_yarn_beta_slow(rope["beta_slow"])
    writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
    writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
    return convert_llama(writer, config | {"rope_theta": rope["rope_theta"]}, weights, wrong_rope)


def _convert_qwen3_next(writer, config, weights, _wrong_rope):
    """Write a Qwen3-Next's own settings, and yield its tensors in llama.cpp's layout."""
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * config["partial_rotary_factor"]))
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])

    tensors = dict(weights)
    for name, weight in tensors.items():
        if ".experts.0." in name:
            names = (
                name.replace(".experts.0.", f".experts.{n}.") for n in range(config["num_experts"])
            )
            yield (
                name.replace(".experts.0.", ".experts."),
                np.stack([tensors[key] for key in names]),
            )
        elif name.endswith("A_log"):
            yield name, -np.exp(weight)
        elif name.endswith("dt_bias"):
            yield name.replace("dt_bias", "dt_proj.bias"), weight
        elif "conv1d" in name or "shared_expert_gate" in name:
            yield name, weight.squeeze()
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            # transformers adds 1 to these norms' weights as it runs.
            yield name, weight + 1
        elif not re.search(r"\.experts\.\d", name):
            yield name, weight


CONVERSIONS = {
    "ministral3": Conversion(gguf.MODEL_ARCH.MISTRAL3, "smollm", _convert_ministral3),
    "qwen3_next": Conversion(gguf.MODEL_ARCH.QWEN3NEXT, "smollm", _convert_qwen3_next),
}
