# Each entry has the fields of `Bug`, in catalogue.py. A model with random weights keeps the published
# model's RoPE settings, windows and chunk sizes, since those decide which prompts show its bug.

opt-double-scale:
  what: OPT's attention is scaled twice
  report: huggingface/transformers#38277
  engine: transformers
  broken: 4.52.2
  fixed: 4.57.6
  cause: attention-scale
  dtype: float16
  config: {model_type: opt, architectures: [OPTForCausalLM], ffn_dim: 256, word_embed_proj_dim: 128,
           max_position_embeddings: 2048}

gpt2-layer-scale:
  what: GPT-2's `scale_attn_by_inverse_layer_idx` is ignored
  report: huggingface/transformers#44380
  engine: transformers
  broken: 4.57.6
  fixed: 5.15.0
  cause: attention-scale
  dtype: float16
  weights: distilgpt2
  config: {scale_attn_by_inverse_layer_idx: true}

rope-parameters:
  what: The `rope_parameters` that transformers 5 saves are ignored
  report: vllm-project/vllm#42624
  engine: transformers
  broken: 4.57.6
  fixed: 5.15.0
  cause: rope-base
  weights: SmolLM2-135M
  config: {rope_theta: null, rope_scaling: null, rope_parameters: {rope_type: default, rope_theta: 100000}}

lfm2-padding:
  what: LFM2's convolutions read a batch's padding
  report: huggingface/transformers#41790
  engine: transformers
  broken: 4.57.6
  fixed: 5.15.0
  config: {model_type: lfm2, architectures: [Lfm2ForCausalLM], num_key_value_heads: 2,
           layer_types: [conv, conv, full_attention, conv], block_auto_adjust_ff_dim: false}

deepseek-v2-mscale:
  what: DeepSeek-V2's attention scale lacks `mscale_all_dim`
  report: huggingface/transformers#47435
  engine: transformers
  broken: 5.5.4
  fixed: 5.15.0
  cause: attention-scale
  config: {model_type: deepseek_v2, architectures: [DeepseekV2ForCausalLM], num_key_value_heads: 4,
           max_position_embeddings: 163840, kv_lora_rank: 32, q_lora_rank: 32, qk_nope_head_dim: 32,
           qk_rope_head_dim: 16, v_head_dim: 32, n_routed_experts: 8, n_shared_experts: 1,
           num_experts_per_tok: 2, moe_intermediate_size: 64, first_k_dense_replace: 1, n_group: 1,
           topk_group: 1, rope_theta: 10000,
           rope_scaling: {type: yarn, factor: 40, original_max_position_embeddings: 4096, beta_fast: 32,
                          beta_slow: 1, mscale: 0.707, mscale_all_dim: 0.707}}

olmo3-yarn:
  what: OLMo 3's sliding-window layers get YaRN too
  report: huggingface/transformers#45945
  engine: transformers
  broken: 5.5.4
  fixed: 5.15.0
  cause: rope-layers
  config: {model_type: olmo3, architectures: [Olmo3ForCausalLM], max_position_embeddings: 65536,
           sliding_window: 4096, rope_theta: 500000,
           layer_types: [sliding_attention, sliding_attention, sliding_attention, full_attention],
           rope_scaling: {rope_type: yarn, factor: 8.0, original_max_position_embeddings: 8192,
                          beta_fast: 32, beta_slow: 1, attention_factor: 1.2079441541679836}}

glm5-rope-pairs:
  what: GLM-5's RoPE rotates the wrong pairs
  report: huggingface/transformers#46372
  engine: transformers
  broken: 5.5.4
  fixed: 5.15.0
  cause: rope-pairs
  config: &glm5
    {model_type: glm_moe_dsa, architectures: [GlmMoeDsaForCausalLM], num_key_value_heads: 4,
     kv_lora_rank: 32, q_lora_rank: 32, qk_nope_head_dim: 32, qk_rope_head_dim: 16, v_head_dim: 32,
     n_routed_experts: 8, num_experts_per_tok: 2, moe_intermediate_size: 64, index_n_heads: 4,
     index_head_dim: 32, index_topk: 2048, rope_parameters: {rope_type: default, rope_theta: 1000000}}

nemotron-h-chunks:
  what: Nemotron-H loses Mamba's state between chunks of 128 tokens
  report: huggingface/transformers#47246
  engine: transformers
  broken: 5.5.4
  fixed: 5.15.0
  config: {model_type: nemotron_h, architectures: [NemotronHForCausalLM], hybrid_override_pattern: M*ME,
           num_key_value_heads: 2, head_dim: 32, mamba_num_heads: 4, mamba_head_dim: 32,
           ssm_state_size: 16, n_groups: 1, chunk_size: 128, expand: 1, use_mamba_kernels: false,
           n_routed_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 64,
           moe_shared_expert_intermediate_size: 128}

granite-pre-tokenizer:
  what: Granite 4's text is split by GPT-2's rules
  report: huggingface/transformers#45812
  engine: transformers
  broken: 5.5.4
  fixed: 5.15.0
  cause: tokenization
  tokenizer: granite-4.0
  config: {model_type: granite, architectures: [GraniteForCausalLM], vocab_size: 100352,
           bos_token_id: 100257, eos_token_id: 100257, pad_token_id: 100256, attention_multiplier: 0.177}

lost-spaces:
  what: A byte-level tokenizer under Llama's class loses every space
  report: huggingface/transformers#45488
  engine: transformers
  broken: 5.5.4
  fixed: 5.26.0
  cause: tokenization
  weights: SmolLM2-135M
  tokenizer_config: {tokenizer_class: LlamaTokenizerFast, add_prefix_space: null}

gemma2-soft-cap:
  what: Gemma 2's default attention drops the soft cap of 50
  report: huggingface/transformers#31887
  engine: transformers
  broken: 5.5.4
  fixed: 5.26.0
  cause: attention-cap
  otherwise: {dtype: float32}
  config: {model_type: gemma2, architectures: [Gemma2ForCausalLM], num_key_value_heads: 2, head_dim: 32,
           query_pre_attn_scalar: 32, attn_logit_softcapping: 50.0, sliding_window: 4096}

doge-not-causal:
  what: Doge attends to later tokens in a batch without padding
  report: huggingface/transformers#48748
  engine: transformers
  broken: 5.5.4
  fixed: 5.26.0
  config: {model_type: doge, architectures: [DogeForCausalLM], num_key_value_heads: 2}

mamba2-norm-groups:
  what: Mamba-2's gated norm ignores `n_groups`
  report: huggingface/transformers#40861
  engine: transformers
  broken: 5.15.0
  fixed: 5.26.0
  config: {model_type: mamba2, architectures: [Mamba2ForCausalLM], num_hidden_layers: 2, num_heads: 8,
           head_dim: 32, state_size: 16, n_groups: 8, chunk_size: 256, intermediate_size: null,
           num_attention_heads: null}

glm5-indexer:
  what: GLM-5's indexer picks the wrong 2,048 tokens of a longer context
  report: huggingface/transformers#46842
  engine: transformers
  broken: 5.12.1
  fixed: 5.15.0
  config: *glm5

deepseek-v4-padding:
  what: DeepSeek-V4 compresses a batch's padding with its tokens
  report: huggingface/transformers#45938
  engine: transformers
  broken: 5.15.0
  fixed: 5.26.0
  # In half precision, the broken release stops with an error of dtypes.
  dtype: float32
  config: {model_type: deepseek_v4, architectures: [DeepseekV4ForCausalLM], num_attention_heads: 2,
           head_dim: 64, qk_rope_head_dim: 16, q_lora_rank: 64, moe_intermediate_size: 64,
           n_routed_experts: 8, num_experts_per_tok: 2, o_groups: 2, o_lora_rank: 32, index_n_heads: 2,
           index_head_dim: 32, index_topk: 512, compress_ratios: [0, 4, 128, 4], num_hash_layers: 3,
           sliding_window: 128}

ministral3-yarn-llama-cpp:
  what: Ministral 3 gets the wrong attention factor for YaRN
  report: ggml-org/llama.cpp#17945
  engine: llama.cpp
  broken: "7327"
  fixed: "7423"
  cause: attention-scale
  config:
    {model_type: ministral3, architectures: [Ministral3ForCausalLM], num_key_value_heads: 2, head_dim: 32,
     max_position_embeddings: 262144, rms_norm_eps: 1.0e-5,
     rope_parameters: &yarn
       {rope_type: yarn, rope_theta: 1000000.0, factor: 16.0, beta_fast: 32.0, beta_slow: 1.0,
        original_max_position_embeddings: 16384, mscale: 1.0, mscale_all_dim: 1.0, llama_4_scaling_beta: 0.1}}

qwen3-next-decay:
  what: Qwen3-Next's prefill decays its state along the wrong axis
  report: ggml-org/llama.cpp#19324
  engine: llama.cpp
  broken: "7880"
  fixed: "8224"
  config: {model_type: qwen3_next, architectures: [Qwen3NextForCausalLM], num_key_value_heads: 2,
           head_dim: 64, partial_rotary_factor: 0.25, rope_theta: 10000000, rms_norm_eps: 1.0e-6,
           linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_value_head_dim: 128,
           linear_num_key_heads: 1, linear_num_value_heads: 2, num_experts: 8, num_experts_per_tok: 2,
           moe_intermediate_size: 64, shared_expert_intermediate_size: 64}

ministral3-yarn-vllm:
  what: Ministral 3's `mscale` and `mscale_all_dim` are ignored
  report: vllm-project/vllm#48621
  engine: vLLM
  broken: 0.26.0
  fixed: 0.32.0
  cause: attention-scale
  weights: SmolLM2-135M
  config: {model_type: ministral3, architectures: [Ministral3ForCausalLM], head_dim: 64, rope_theta: null,
           rope_scaling: null, max_position_embeddings: 262144,
           rope_parameters: {<<: *yarn, rope_theta: 100000.0}}
