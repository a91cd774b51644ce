"""Assertions that the conformance tests share."""

import functools

import pytest

from pytest_trtllm.core.errors import Unsupported
from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.llm import features_used
from pytest_trtllm.core.sampling import OutputConfig, SamplingConfig

from . import truth

STORY = "Once upon a time, there was a little"
STEPS = 5


def ask(prompt=STORY, **settings):
    """A request from the fields of Request, SamplingConfig and OutputConfig together."""

    def part(kind):
        return {name: settings.pop(name) for name in kind.__dataclass_fields__ if name in settings}

    settings.setdefault("max_new_tokens", STEPS)
    sampling, output = SamplingConfig(**part(SamplingConfig)), OutputConfig(**part(OutputConfig))
    return Request(prompt, sampling, output, **settings)


def run(llm, prompt=STORY, **settings):
    return llm.generate([ask(prompt, **settings)])[0]


@functools.lru_cache(maxsize=1)
def plain(llm):
    return run(llm)


def refuses(llm, prompt=STORY, **settings):
    """True where the backend does not list what this needs, once it has been seen to say so."""
    request = ask(prompt, **settings)
    lacking = features_used(request) - set(llm.info.features)
    if lacking:
        with pytest.raises(Unsupported, match=min(lacking)):
            llm.generate([request])
    return bool(lacking)


def tolerance(llm):
    """How far a healthy logprob may be from the truth."""
    return 5e-3 if llm.info.precision.dtype == "float32" else 0.1


def true_rows(llm, output, prefix=(), changes=None):
    tokens = [*prefix, *output.token_ids]
    return truth.logprobs(llm, output.prompt_token_ids, tokens, changes)[len(prefix) :]


def assert_greedy(llm, output, prefix=(), changes=None):
    """Each token is the model's best, or ties with it."""
    rows = true_rows(llm, output, prefix, changes)
    best = rows.max(-1).values.tolist()
    assert truth.chosen(rows, output.token_ids) == pytest.approx(best, abs=tolerance(llm))


def assert_scores(llm, steps, rows, tokens, k):
    """Each step has its token and the k likeliest, with the model's raw logprobs."""
    for step, row, token in zip(steps, rows, tokens, strict=True):
        assert token in step
        assert max(k, 1) <= len(step) <= k + 1
        assert dict(step) == pytest.approx({t: row[t].item() for t in step}, abs=tolerance(llm))
        best = sorted(step.values(), reverse=True)[:k]
        assert best == pytest.approx(row.topk(k).values.tolist(), abs=tolerance(llm))


def assert_beams(llm, output, width, length_penalty=0.0):
    assert len({beam.token_ids for beam in output.beams}) == width
    ranks = []
    for beam in output.beams:
        rows = truth.logprobs(llm, output.prompt_token_ids, beam.token_ids)
        total = sum(truth.chosen(rows, beam.token_ids))
        assert beam.text == llm.decode(beam.token_ids)
        if width > 1 or beam.cumulative_logprob is not None:
            assert beam.cumulative_logprob == pytest.approx(total, abs=3 * tolerance(llm))
        ranks.append(total / len(beam.token_ids) ** length_penalty)
    assert ranks == pytest.approx(sorted(ranks, reverse=True), abs=tolerance(llm))
