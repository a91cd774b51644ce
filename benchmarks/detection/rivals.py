"""The four methods in use today. Each compares a run with a healthy one of its precision."""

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
    """Generate the requests, and return the outputs with their cost in tokens and seconds."""
    llm.info  # noqa: B018 - loads it before the clock starts
    started = time.monotonic()
    outputs = llm.generate(requests)
    tokens = sum(len(output.token_ids) for output in outputs)
    return outputs, {"tokens": tokens, "seconds": round(time.monotonic() - started, 2)}


def text_requests(task=None):
    """Return the requests of `short`, or of a LoRA task, as the text methods would send them."""
    return [
        replace(r, sampling=replace(r.sampling, ignore_eos=False), output=OutputConfig(logprobs=5))
        for r in (task or Drift.short()).requests
    ]


def exact(expected, actual):
    """Return whether two outputs have the same text."""
    return expected.text == actual.text


def similar(expected, actual):
    """Return whether two outputs' texts have a difflib ratio of at least 0.8."""
    return SequenceMatcher(None, expected.text, actual.text).ratio() >= SIMILAR


def top_five(expected, actual):
    """Return whether, at the first differing token, each choice is in the other's top five.

    That is the rule of vLLM's tests.
    """
    for position, (expected_token, token) in enumerate(
        zip(expected.token_ids, actual.token_ids, strict=False)
    ):
        if expected_token != token:
            return (
                token in expected.logprobs[position] and expected_token in actual.logprobs[position]
            )
    return True


TEXT_RULES = {"exact text": exact, "difflib 0.8": similar, "top 5": top_five}


def by_text(healthy, outputs, cost):
    """Return, for each text method, whether it raises an alarm on the outputs, and its cost.

    As in their own suites, one request that fails fails the test.
    """
    return {
        name: {"alarm": not all(map(rule, healthy, outputs)), **cost}
        for name, rule in TEXT_RULES.items()
    }


def rouge_1(llm, items):
    """Return the mean ROUGE-1 of the engine's summaries, from 0 to 100, and their cost."""
    from rouge_score.rouge_scorer import RougeScorer

    outputs, cost = timed(llm, [item.request for item in items])
    score = RougeScorer(["rouge1"]).score
    pairs = zip(items, outputs, strict=True)
    mean = fmean(score(item.target, output.text)["rouge1"].fmeasure for item, output in pairs)
    return round(100 * mean, 2), cost
