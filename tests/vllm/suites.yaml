# Every suite that a server can take with this model and no dataset. The first row is vLLM as it
# comes. The others are in float32, which is eight times as fast where the CPU lacks bfloat16.
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    backend: openai
    configs:
      - dtype: bfloat16
        suites: [drift, similarity, text, chat]
      - dtype: float32
        suites:
          - reuse
          - pressure
          - ragged: {max_length: 192}
          - long: {max_length: 512, decode: 144}
          - summarization: {max_new_tokens: 16}
          - passkey: {samples: 40, lines: 2, max_new_tokens: 8}
          - perplexity: {file: ./../../pytest_trtllm/tasks/data/summaries.jsonl, samples: 24, max_prompt_tokens: 64}
          - custom: {file: ./counting.jsonl, scorer: starts_with, max_new_tokens: 3}
      # On a CPU, a vLLM with room for adapters dies of a request for prompt logprobs.
      - dtype: float32
        suites: [lora]
      - dtype: float32
        suites: [sampler]
