# What `pytest -m accuracy` runs: small public models and bundled prompts, in minutes on a CPU.
version: 1
backend: auto
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    configs:
      - {dtype: float16, suites: [drift, similarity]}

  - model: EleutherAI/pythia-14m
    revision: cf967c0a9a04383db6f7b1108d86b2962634b4ac
    backends: [transformers]  # TensorRT-LLM's PyTorch flow has no GPT-NeoX
    configs:
      - {dtype: float32, suites: [drift, similarity]}
      - {dtype: float16}
      - {dtype: bfloat16}
      - {dtype: float32, tp: 2}

  - model: google-t5/t5-small
    revision: df1b051c49625cf57a3d0d8d3863ed4d13564fe4
    backends: [transformers]
    configs:
      - {dtype: float32, suites: [drift, summarization]}

  # A small Llama with seeded random weights, whose heads divide by two.
  - model: ./models/llama
    no_weights: true
    configs:
      - {dtype: float16, tp: 2}
      - {dtype: float16, pp: 2}
