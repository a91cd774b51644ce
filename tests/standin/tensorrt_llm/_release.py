"""Which release this is, and the names that it has."""

import os

VERSION = {
    "1.0rc4": "1.0.0rc4",
    "1.0": "1.0.0",
    "1.2": "1.2.1",
    "1.3rc23": "1.3.0rc23",
    "1.3rc24": "1.3.0rc24",
    "1.3": "1.3.0",
    "1.4": "1.4.0rc4",
}[os.environ["TRTLLM_STANDIN_RELEASE"]]
# A release candidate behaves as its release does, except where the code asks for its VERSION.
RELEASE = VERSION[:3]
HAS_SAMPLER_TYPE = RELEASE == "1.2" or VERSION.startswith("1.3.0rc")


def only_in(module, *releases):
    if RELEASE not in releases:
        raise ModuleNotFoundError(f"No module named {module!r}", name=module)


def names(always, **by_release):
    """A keyword such as `v10_12` holds the names of 1.0 and 1.2. 1.4 has those of 1.3."""
    tag = min(RELEASE, "1.3").replace(".", "")
    more = [text for key, text in by_release.items() if tag in key]
    return " ".join([always, *more]).split()


BASE = names(
    """backend batched_logits_processor cache_transceiver_config context_parallel_size cp_config
    decoding_config dtype enable_attention_dp enable_chunked_prefill enable_lora
    gather_generation_logits gpus_per_node guided_decoding_backend iter_stats_max_iterations
    kv_cache_config load_format lora_config max_batch_size max_beam_width max_input_len
    max_num_tokens max_seq_len model moe_cluster_parallel_size moe_expert_parallel_size
    moe_tensor_parallel_size num_postprocess_workers peft_cache_config pipeline_parallel_size
    postprocess_tokenizer_dir reasoning_parser request_stats_max_iterations revision
    scheduler_config skip_tokenizer_init speculative_config tensor_parallel_size tokenizer
    tokenizer_mode tokenizer_revision trust_remote_code""",
    v10_12="fail_fast_on_attention_window_too_large",
    v12_13="""enable_lm_head_tp_in_adp env_overrides orchestrator_type otlp_traces_endpoint
    pp_partition return_perf_metrics sparse_attention_config""",
)
TORCH = names(
    """allreduce_strategy attention_dp_config attn_backend checkpoint_format checkpoint_loader
    cuda_graph_config disable_overlap_scheduler enable_autotuner enable_iter_perf_stats
    enable_iter_req_stats enable_layerwise_nvtx_marker enable_min_latency
    force_dynamic_quantization garbage_collection_gen0_threshold moe_config print_iter_log
    stream_interval torch_compile_config""",
    v10="enable_mixed_sampler enable_trtllm_sampler",
    v12="disable_flashinfer_sampling enable_sleep",
    v12_13="""batch_wait_max_tokens_ratio batch_wait_timeout_iters batch_wait_timeout_ms
    kv_connector_config max_stats_len mm_encoder_only nvfp4_gemm_config perf_metrics_max_requests
    sampler_force_async_worker""",
    v13="""encode_only encoder_cuda_graph_config encoder_max_batch_size encoder_max_num_tokens
    enable_in_graph_sampling generation_config kv_cache_compression_config model_kwargs
    prefill_cuda_graph_backend telemetry_config""",
)
if HAS_SAMPLER_TYPE:
    TORCH.append("sampler_type")
ENGINE = names(
    """batching_type build_config calib_config embedding_parallel_mode enable_build_cache
    enable_prompt_adapter enable_tqdm extended_runtime_perf_knob_config fast_build
    max_prompt_adapter_token normalize_log_probs quant_config workspace""",
    v10="auto_parallel auto_parallel_world_size",
)
KV_CACHE = names(
    """copy_on_partial_reuse cross_kv_cache_fraction dtype enable_block_reuse enable_partial_reuse
    event_buffer_max_size free_gpu_memory_fraction host_cache_size max_attention_window max_tokens
    secondary_offload_min_priority sink_token_length use_uvm""",
    v10_12="onboard_blocks",
    v12_13="max_gpu_total_bytes mamba_ssm_cache_dtype tokens_per_block",
    v13="use_kv_cache_manager_v2",
)
SAMPLING = names(
    """add_special_tokens bad bad_token_ids beam_search_diversity_rate best_of detokenize
    early_stopping embedding_bias end_id exclude_input_from_output frequency_penalty
    guided_decoding ignore_eos include_stop_str_in_output length_penalty logits_processor logprobs
    max_tokens min_p min_tokens n no_repeat_ngram_size pad_id presence_penalty prompt_logprobs
    repetition_penalty return_context_logits return_encoder_output return_generation_logits
    return_perf_metrics seed skip_special_tokens spaces_between_special_tokens stop stop_token_ids
    temperature top_k top_p top_p_decay top_p_min top_p_reset_ids truncate_prompt_tokens
    use_beam_search""",
    v10_12="_return_log_probs lookahead_config",
    v12_13="prompt_ignore_length",
    v13="logprobs_mode logprobs_simple_format prompt_logprobs_simple_format",
)
