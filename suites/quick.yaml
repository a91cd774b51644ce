# What `pytest -m accuracy` runs: small models and bundled prompts, in minutes on a CPU.
version: 1
backend: auto
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    configs:
      - {dtype: float16, suites: [drift, similarity]}
      - dtype: bfloat16
        # An eighth of the audit's usual tokens, as its oracle is slow on a CPU.
        suites: [drift, {audit: {requests: 16, max_new_tokens: 36}}]

  - model: EleutherAI/pythia-14m
    revision: cf967c0a9a04383db6f7b1108d86b2962634b4ac
    backends: [transformers]  # TensorRT-LLM's PyTorch flow has no GPT-NeoX
    configs:
      - {dtype: float32, suites: [drift, similarity, text, sampler]}
      - {dtype: float16}
      - {dtype: float32, tp: 2}
      - dtype: float32
        options: {kv_cache_config: {enable_block_reuse: true}}
        suites: [{lora: {variants: [mixed, switching]}}]

  - model: google-t5/t5-small
    revision: df1b051c49625cf57a3d0d8d3863ed4d13564fe4
    backends: [transformers]
    configs:
      - {dtype: float32, suites: [drift, summarization]}

  # Seeded random weights: a Llama whose heads divide by two, and a Mistral with a short window.
  - model: ./models/llama
    no_weights: true
    configs:
      - {dtype: float16, tp: 2}
      - {dtype: float16, pp: 2}

  - model: ./models/tiny-mistral
    no_weights: true
    backends: [transformers]
    options: {kv_cache_config: {enable_block_reuse: true, max_tokens: 2048}}
    suites: [{long: {max_length: 256, decode: 96}}, {ragged: {max_length: 256}}, reuse, pressure]
    configs:
      - {dtype: float16}
