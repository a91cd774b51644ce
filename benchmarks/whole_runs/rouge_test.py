"""TensorRT-LLM's ROUGE test on a running server, with none of this project's code.

    python rouge_test.py URL MODEL_FOLDER ARTICLES.jsonl SAMPLES

It leaves out the imports of TensorRT-LLM and of `datasets`, so the real test takes longer.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from rouge_score import rouge_scorer, scoring
from transformers import AutoTokenizer

PROMPT_TOKENS, NEW_TOKENS, BATCH_SIZE = 924, 100, 128
KINDS = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def main(url, folder, articles, samples):
    """Have the server summarise so many of the articles, and print their mean ROUGE-1."""
    rows = [json.loads(line) for line in Path(articles).read_text().splitlines()[: int(samples)]]
    texts = [f"{row['article']} TL;DR:" for row in rows]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = tokenizer(texts, truncation=True, max_length=PROMPT_TOKENS).input_ids
    limits = httpx.Limits(max_connections=BATCH_SIZE)
    with httpx.Client(base_url=url, limits=limits, timeout=None, trust_env=False) as client:
        model = client.get("/v1/models").json()["data"][0]["id"]

        def summarise(prompt):
            """Return the server's greedy continuation of one prompt."""
            body = {"model": model, "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
            reply = client.post("/v1/completions", json=body | {"stream": False})
            return reply.raise_for_status().json()["choices"][0]["text"]

        with ThreadPoolExecutor(BATCH_SIZE) as threads:
            summaries = list(threads.map(summarise, prompts))
    scorer, aggregator = rouge_scorer.RougeScorer(KINDS), scoring.BootstrapAggregator()
    for row, summary in zip(rows, summaries, strict=True):
        aggregator.add_scores(scorer.score(row["highlights"], summary))
    print(f"ROUGE-1 {100 * aggregator.aggregate()['rouge1'].mid.fmeasure:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
