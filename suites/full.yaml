# What quick.yaml leaves out. Two references are of data under --trtllm-datasets: 600 rows of
# CNN/DailyMail's validation split, and word-level WikiText. Other data needs --trtllm-record.
version: 1
backend: auto
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    configs:
      - {dtype: bfloat16, suites: [drift, similarity, text]}
      - {dtype: float32, backends: [transformers]}

  - model: EleutherAI/pythia-14m
    revision: cf967c0a9a04383db6f7b1108d86b2962634b4ac
    backends: [transformers]
    configs:
      - {dtype: float32, suites: [{lora: {variants: [eviction, nemo, fused]}}]}
      - dtype: float16
        suites:
          - passkey: {samples: 40, lines: 2, max_new_tokens: 6}
          - perplexity: {max_prompt_tokens: 128}

  - model: google-t5/t5-small
    revision: df1b051c49625cf57a3d0d8d3863ed4d13564fe4
    backends: [transformers]
    suites:
      - cnn_dailymail: {samples: 64, max_prompt_tokens: 256, max_new_tokens: 48}
    configs:
      - {dtype: float32}
      - {dtype: bfloat16}
      - {dtype: float32, suites: [{beams: {widths: [2, 4], searches: 12, max_new_tokens: 12}}]}

  # Short, model-written texts, as this one is slow on a CPU.
  - model: facebook/bart-large-cnn
    revision: 37f520fa929c961707657b28798b30c003dd100b
    backends: [transformers]
    dtype: float32
    suites:
      - drift: {prompts: prompts/news.txt}
      - summarization: {file: prompts/briefs.jsonl, max_new_tokens: 6}
      - beams: {widths: [2, 4], file: prompts/briefs.jsonl, searches: 6, max_new_tokens: 6}
