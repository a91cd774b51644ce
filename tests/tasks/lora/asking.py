"""Short requests, and their logprobs as flat lists."""

from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.sampling import OutputConfig, SamplingConfig

PROMPT = "The tide came in"


def ask(adapter, prompt=PROMPT, tokens=4):
    sampling = SamplingConfig(max_new_tokens=tokens, ignore_eos=True)
    return Request(prompt, sampling, OutputConfig(logprobs=0), adapter)


def scores(output):
    return [step[token] for step, token in zip(output.logprobs, output.token_ids, strict=True)]
