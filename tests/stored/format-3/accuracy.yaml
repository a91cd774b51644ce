version: 1
backend: transformers
models:
  - model: EleutherAI/pythia-14m
    revision: cf967c0a9a04383db6f7b1108d86b2962634b4ac
    dtype: float32
    prompts: log.jsonl
    suites: [drift, {similarity: {max_new_tokens: 8}}, {perplexity: {file: passages.txt, samples: 16, max_prompt_tokens: 6}}]
