# What quick.yaml leaves out. CNN/DailyMail's reference is of 600 rows of the validation split, in
# cnn_dailymail/test.jsonl under --trtllm-datasets; other rows need their own (--trtllm-record).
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

  - model: google-t5/t5-small
    revision: df1b051c49625cf57a3d0d8d3863ed4d13564fe4
    backends: [transformers]
    suites:
      - cnn_dailymail: {samples: 64, max_prompt_tokens: 256, max_new_tokens: 48}
    configs:
      - {dtype: float32}
      - {dtype: bfloat16}
