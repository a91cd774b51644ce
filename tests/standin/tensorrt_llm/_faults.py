"""TRTLLM_STANDIN_WRONG=graphs+overlap,reuse skews decode steps under both of the first two
features, or under the third. With `processors`, logits processors are never called.
"""

import os


def is_wrong(args, cache):
    knobs = getattr(args, "extended_runtime_perf_knob_config", None)
    on = {
        "always": True,
        "processors": False,
        "graphs": getattr(args, "cuda_graph_config", knobs and knobs.cuda_graph_mode),
        "overlap": not getattr(args, "disable_overlap_scheduler", True),
        "reuse": args.kv_cache_config.enable_block_reuse,
        "chunks": args.enable_chunked_prefill,
        "speculation": args.speculative_config,
        "v2": cache.is_v2,
    }
    causes = filter(None, os.environ.get("TRTLLM_STANDIN_WRONG", "").split(","))
    return any(all(on[name] for name in cause.split("+")) for cause in causes)
