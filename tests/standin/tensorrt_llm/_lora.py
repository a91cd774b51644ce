from dataclasses import dataclass, field

from ._release import RELEASE

DEFAULT_MODULES = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_dense": "o_proj",
    "mlp_h_to_4h": "gate_proj",
    "mlp_4h_to_h": "down_proj",
    "mlp_gate": "up_proj",
}
FUSED_MODULES = {"attn_qkv": "qkv_proj", "mlp_gate_up": "gate_up_proj"}


@dataclass
class LoraConfig:
    lora_dir: list = field(default_factory=list)
    lora_ckpt_source: str = "hf"
    max_lora_rank: int = 64
    lora_target_modules: list = field(default_factory=list)
    trtllm_modules_to_hf_modules: dict = field(default_factory=dict)
    max_loras: int | None = None
    max_cpu_loras: int | None = None
    if RELEASE != "1.0":
        swap_gate_up_proj_lora_b_weight: bool = True
