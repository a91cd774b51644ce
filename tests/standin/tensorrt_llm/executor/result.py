"""A finished sequence, reported as each sampler and release does."""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import torch

from .._release import RELEASE


class RequestError(RuntimeError):
    pass


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None


@dataclass
class CompletionOutput:
    text: str
    token_ids: list
    finish_reason: str | None
    stop_reason: str | int | None = None
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cumulative_logprob: float | None = None
    generation_logits: torch.Tensor | None = None
    request_perf_metrics: SimpleNamespace | None = None
    text_diff: str = ""


def top_logprobs(row, k, token=None):
    logprobs = row.log_softmax(-1)
    ids = logprobs.topk(k).indices.tolist()
    ids += [token] if token is not None and token not in ids else []
    return {each: Logprob(logprobs[each].item(), rank) for rank, each in enumerate(ids, 1)}


def wants_logprobs(params):
    return bool(params.logprobs) or (RELEASE >= "1.3" and params.logprobs == 0)


def _logprobs(sequence, k, sampler):
    steps = zip(sequence.tokens, sequence.raw, sequence.shaped, strict=True)
    if sampler == "engine" or RELEASE >= "1.3":
        return [top_logprobs(raw, k, token) for token, raw, _ in steps]
    if sampler == "cpp" or RELEASE == "1.0":
        return [top_logprobs(shaped, 0, token) for token, _, shaped in steps]
    return [top_logprobs(raw, k) for _, raw, _ in steps]


def completion(sequence, params, stops, sampler, tokenizer):
    """`stops` pairs each stop word or id with its tokens."""
    tokens, matched = list(sequence.tokens), None
    if sequence.reason == "end" and sampler in ("engine", "cpp"):
        tokens.pop()
    kept = len(tokens)
    if sequence.reason == "stop":
        matched, ids = next(stop for stop in stops if tokens[-len(stop[1]) :] == stop[1])
        tokens = tokens if params.include_stop_str_in_output else tokens[: -len(ids)]
    text = tokenizer.decode(tokens, skip_special_tokens=params.skip_special_tokens)
    output = CompletionOutput(text, tokens, "length" if sequence.reason == "length" else "stop")
    output.stop_reason = matched
    # A word that the tokens did not match is cut from the text alone.
    if word := next((word for word in params.stop or () if word in text), None):
        end = text.index(word) + (len(word) if params.include_stop_str_in_output else 0)
        output.text, output.finish_reason, output.stop_reason = text[:end], "stop", word
    if params.use_beam_search:
        summed = params._return_log_probs if sampler == "engine" else wants_logprobs(params)
        output.cumulative_logprob = sequence.total if summed else None
        if summed and sampler == "engine":
            output.logprobs = [sequence.total / kept] * kept  # bare numbers
    elif wants_logprobs(params):
        output.logprobs = _logprobs(sequence, params.logprobs, sampler)[:kept]
    if params.return_generation_logits:
        output.generation_logits = torch.stack(sequence.raw)[:kept]
        if sampler == "engine":
            output.generation_logits = torch.nn.functional.pad(
                output.generation_logits, (0, 8, 0, 1)
            )
    return output


class RequestOutput:
    """A future. Streaming yields this same object again and again."""

    def __init__(self, llm, prompt, prompt_token_ids):
        self._llm, self.prompt, self.prompt_token_ids = llm, prompt, prompt_token_ids
        self.outputs, self.context_logits, self.error = [], None, None
        if RELEASE != "1.0":
            self.cached_tokens = 0
            # It never speculates.
            self.avg_decoded_tokens_per_iter = 1.0

    def result(self, timeout=None):
        self._llm.work()
        if self.error:
            raise RequestError(self.error)
        return self

    def abort(self):
        self._llm.pending = [job for job in self._llm.pending if job.future is not self]

    def __iter__(self):
        [whole], sent = self.result().outputs, ""
        for count in range(1, len(whole.token_ids) + 1):
            text = self._llm.tokenizer.decode(whole.token_ids[:count], skip_special_tokens=True)
            text = text.rstrip("\ufffd")[: len(whole.text)]
            text = whole.text if count == len(whole.token_ids) else text
            self.outputs, sent = [replace(whole, text=text, text_diff=text[len(sent) :])], text
            yield self
