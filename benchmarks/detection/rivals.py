"""The four methods in use today. Each holds a run against a healthy one in the same precision."""

import time
from dataclasses import replace
from difflib import SequenceMatcher
from statistics import fmean

from pytest_trtllm import Drift, OutputConfig

SIMILAR = 0.8
# TensorRT-LLM's own threshold at its default of 512 samples.
ROUGE_SAMPLES = 512
ROUGE_DROP = 1.99


def timed(llm, requests):
    llm.info  # noqa: B018 - loads it before the clock starts
    started = time.monotonic()
    outputs = llm.generate(requests)
    tokens = sum(len(output.token_ids) for output in outputs)
    return outputs, {"tokens": tokens, "seconds": round(time.monotonic() - started, 2)}


def text_requests(task=None):
    """The prompts and lengths of `short`, as text; or those of a LoRA task, with its adapters."""
    return [
        replace(r, sampling=replace(r.sampling, ignore_eos=False), output=OutputConfig(logprobs=5))
        for r in (task or Drift.short()).requests
    ]


def exact(expected, actual):
    return expected.text == actual.text


def similar(expected, actual):
    return SequenceMatcher(None, expected.text, actual.text).ratio() >= SIMILAR


def top_five(expected, actual):
    """vLLM's rule: at the first differing token, each side's choice is in the other's top five."""
    for at, (wanted, token) in enumerate(zip(expected.token_ids, actual.token_ids, strict=False)):
        if wanted != token:
            return token in expected.logprobs[at] and wanted in actual.logprobs[at]
    return True


TEXT_RULES = {"exact text": exact, "difflib 0.8": similar, "top 5": top_five}


def by_text(healthy, outputs, cost):
    """As in their own suites, one request that fails fails the test."""
    return {
        name: {"alarm": not all(map(rule, healthy, outputs)), **cost}
        for name, rule in TEXT_RULES.items()
    }


def rouge_1(llm, items):
    from rouge_score.rouge_scorer import RougeScorer

    outputs, cost = timed(llm, [item.request for item in items])
    score = RougeScorer(["rouge1"]).score
    pairs = zip(items, outputs, strict=True)
    mean = fmean(score(item.target, output.text)["rouge1"].fmeasure for item, output in pairs)
    return round(100 * mean, 2), cost
