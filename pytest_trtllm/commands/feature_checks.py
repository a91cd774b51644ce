"""Quick checks for `doctor`, which each request one feature and look for its effect."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..core.errors import Unsupported
from ..core.generation import GenerationOutput, Logprobs, Request
from ..core.llm import LLM
from ..core.pooling import RERANK, SPEECH, TRUNCATION, PoolingBatch, Vector
from ..core.sampling import OutputConfig, SamplingConfig
from ..tasks.prompted import bundled_clips

# Open-ended, so that no model is certain of the next token.
_PROMPT = "Once upon a time, in a town by the sea, there was a"
_NEW_TOKENS = 12
_DRAWS = 24


class EffectNotObservable(Exception):
    """The engine accepts a feature, but lacks another that is needed to see its effect."""


class FeatureChecks:
    """Tries an engine's features on one short prompt.

    Each check returns whether the effect showed, and raises Unsupported if the backend refuses.
    """

    def __init__(self, llm: LLM) -> None:
        self.llm = llm

    def by_feature(self) -> dict[str, Callable[[], bool]]:
        """Return, by feature name, a function that tries the feature and says whether it works."""
        kind = self.llm.deployment.model_kind
        if kind == SPEECH:
            return {"audio": self._clips_are_heard}
        if kind:
            return {kind: self._texts_are_told_apart, TRUNCATION: self._long_texts_are_cut}
        return {
            "greedy": self._greedy_repeats,
            "token_ids": self._token_ids_match_text,
            "logprobs": self._logprobs_work,
            "prompt_logprobs": self._prompt_logprobs_work,
            "generation_logits": self._generation_logits_work,
            "context_logits": self._context_logits_work,
            "prefix": self._prefix_works,
            "stream": self._streaming_works,
            "stop_words": self._stop_words_work,
            "end_id": lambda: len(self._generate(end_id=self._greedy.token_ids[0]).token_ids) == 1,
            "min_length": lambda: self._length_with_early_end(min_length=4) >= 4,
            "ignore_eos": lambda: self._length_with_early_end(ignore_eos=True) == _NEW_TOKENS,
            "temperature": self._temperature_works,
            # A tie may let a third token in.
            "top_k": lambda: self._distinct_first_tokens(top_k=2) in (2, 3),
            "top_p": self._top_p_works,
            "seed": self._seed_works,
            "repetition_penalty": lambda: self._changes_text("repetition_penalty", 2.0, 0.5),
            "presence_penalty": lambda: self._changes_text("presence_penalty", 2.0, -2.0),
            "frequency_penalty": lambda: self._changes_text("frequency_penalty", 2.0, -2.0),
            "output_repetition_penalty": lambda: self._changes_text(
                "output_repetition_penalty", 2.0, 0.5
            ),
            "output_presence_penalty": lambda: self._changes_text(
                "output_presence_penalty", 2.0, -2.0
            ),
            "output_frequency_penalty": lambda: self._changes_text(
                "output_frequency_penalty", 2.0, -2.0
            ),
            "beam_width": self._beams_differ,
            "json_schema": self._json_schema_works,
            "cached_tokens": self._cached_tokens_rise,
        }

    def _clips_are_heard(self) -> bool:
        """Return whether two bundled clips get different transcripts, of which neither is empty."""
        requests = [Request(row.prompt, audio=row.audio) for row in bundled_clips(None)[:2]]
        first, second = (output.text for output in self.llm.generate(requests))
        return bool(first and second) and first != second

    def _vectors(self, *texts: str, max_tokens: int | None = None) -> Sequence[Vector]:
        """Return the texts' embeddings, or their scores for one query."""
        query = "Where?" if self.llm.deployment.model_kind == RERANK else None
        return self.llm.pool(PoolingBatch(texts, query, max_tokens=max_tokens))

    def _texts_are_told_apart(self) -> bool:
        """Return whether two texts get different, finite outputs."""
        return 0 < math.dist(*self._vectors(_PROMPT, "No.")) < math.inf

    def _long_texts_are_cut(self) -> bool:
        """Return whether two texts that differ only beyond `max_tokens` get the same output."""
        if TRUNCATION not in self.llm.info.features:
            raise Unsupported("it cannot be asked to cut an input")
        texts = (f"{_PROMPT} {_PROMPT} cat", f"{_PROMPT} {_PROMPT} dog")
        return self._vectors(texts[0], max_tokens=16) == self._vectors(texts[1], max_tokens=16)

    def _generate(self, output: OutputConfig | None = None, **sampling: Any) -> GenerationOutput:
        """Return the engine's output for the test prompt, under these sampling settings."""
        settings = SamplingConfig(**{"max_new_tokens": _NEW_TOKENS, **sampling})
        return self.llm.generate([_PROMPT], settings, output)[0]

    @cached_property
    def _greedy(self) -> GenerationOutput:
        """The greedy output for the test prompt, which the other checks compare theirs with."""
        return self._generate()

    def _greedy_repeats(self) -> bool:
        """Return whether greedy decoding gives some text, and the same text a second time."""
        return bool(self._greedy.text) and self._generate().text == self._greedy.text

    def _token_ids_match_text(self) -> bool:
        """Return whether the generated token ids decode to the generated text."""
        if "token_ids" not in self.llm.info.features:
            raise Unsupported("it gives only text")
        return self.llm.decode(self._greedy.token_ids).strip() == self._greedy.text.strip()

    def _logprobs_work(self) -> bool:
        """Return whether the engine gives plausible logprobs, in which each greedy token leads."""
        top_k = self.llm.info.best_logprobs(5) or 0
        output = self._generate(OutputConfig(logprobs=top_k))
        steps = [
            (token, logprobs)
            for token, logprobs in zip(output.token_ids, output.logprobs, strict=False)
            if logprobs
        ]
        tokens_lead = all(logprobs[token] == max(logprobs.values()) for token, logprobs in steps)
        return tokens_lead and _are_plausible([logprobs for _, logprobs in steps], top_k)

    def _prompt_logprobs_work(self) -> bool:
        """Return whether the engine gives plausible logprobs for the tokens of the prompt."""
        return _are_plausible(self._generate(OutputConfig(prompt_logprobs=1)).prompt_logprobs, 1)

    def _generation_logits_work(self) -> bool:
        """Return whether each greedy token has the highest of the logits returned for its step."""
        beam = self._generate(OutputConfig(generation_logits=True)).beams[0]
        logits = beam.generation_logits
        return logits is not None and all(
            logits[step][token] == max(logits[step]) for step, token in enumerate(beam.token_ids)
        )

    def _context_logits_work(self) -> bool:
        """Return whether the prompt's last logits are highest for the first generated token."""
        output = self._generate(OutputConfig(context_logits=True), max_new_tokens=1)
        logits = output.context_logits
        return logits is not None and logits[-1][output.token_ids[0]] == max(logits[-1])

    def _prefix_works(self) -> bool:
        """Return whether teacher forcing the first two greedy tokens leads to the third."""
        tokens = self._greedy.token_ids
        request = Request(_PROMPT, SamplingConfig(max_new_tokens=1), prefix=tokens[:2])
        return self.llm.generate([request])[0].token_ids == tokens[2:3]

    def _streaming_works(self) -> bool:
        """Return whether a streamed output comes in several chunks that make up the greedy text."""
        request = Request(_PROMPT, SamplingConfig(max_new_tokens=_NEW_TOKENS), stream=True)
        chunks = self.llm.generate([request])[0].beams[0].chunks
        return len(chunks) > 1 and "".join(chunks) == self._greedy.text

    def _stop_words_work(self) -> bool:
        """Return whether making the third greedy token a stop word ends the output early."""
        # One whole token, as some engines match stop words by their tokens.
        tokens = self._greedy.token_ids
        word = self.llm.decode(tokens[:3]).removeprefix(self.llm.decode(tokens[:2])) or "."
        output = self._generate(stop_words=[word])
        return output.finish_reason == "stop" and len(output.text) < len(self._greedy.text)

    def _length_with_early_end(self, **sampling: Any) -> int:
        """Return the output's length in tokens when the first greedy token is made the end token.

        That is 1, unless the `sampling` settings delay the end.
        """
        if "end_id" not in self.llm.info.features:
            self._generate(**sampling)
            raise EffectNotObservable("accepted, but its effect cannot be seen without end_id")
        return len(self._generate(end_id=self._greedy.token_ids[0], **sampling).token_ids)

    def _distinct_first_tokens(self, **sampling: Any) -> int:
        """Return how many different first tokens repeated sampling gives under these settings."""
        defaults: dict[str, Any] = {"max_new_tokens": 1}
        if "temperature" in self.llm.info.features:
            defaults["temperature"] = 1.5
        outputs = self.llm.generate([_PROMPT] * _DRAWS, SamplingConfig(**defaults | sampling))
        return len({output.text for output in outputs})

    def _temperature_works(self) -> bool:
        """Return whether a low temperature gives at most two first tokens, and a high one more."""
        if self._distinct_first_tokens(temperature=0.001) > 2:
            return False
        return self._distinct_first_tokens(temperature=2.0) > 2

    def _top_p_works(self) -> bool:
        """Return whether a tiny top-p gives at most two first tokens, and a large one more."""
        if self._distinct_first_tokens(top_p=0.001) > 2:
            return False
        return self._distinct_first_tokens(top_p=0.99) > 2

    def _seed_works(self) -> bool:
        """Return whether one seed samples the same text twice, and another seed a different one."""
        first, repeat, other = (self._generate(top_p=0.99, seed=seed).text for seed in (1, 1, 2))
        return first == repeat != other

    def _changes_text(self, setting: str, *values: float) -> bool:
        """Return whether any of these values of a sampling setting changes the greedy text."""
        texts = (self._generate(None, **{setting: value}).text for value in values)
        return any(text != self._greedy.text for text in texts)

    def _beams_differ(self) -> bool:
        """Return whether a beam search of width 2 gives two different beams."""
        return len({beam.token_ids for beam in self._generate(beam_width=2).beams}) == 2

    def _json_schema_works(self) -> bool:
        """Return whether guided decoding restricts the output to the JSON "yes" or "no"."""
        output = self._generate(json_schema={"type": "string", "enum": ["yes", "no"]})
        with suppress(ValueError):
            return json.loads(output.text) in ("yes", "no")
        return False

    def _cached_tokens_rise(self) -> bool:
        """Return whether a prompt of over one KV block has more cached tokens when sent again."""
        if "cached_tokens" not in self.llm.info.features:
            raise Unsupported("it does not report cached tokens")
        length = self.llm.info.tokens_per_block + 8
        prompt = (tuple(self.llm.encode(_PROMPT)) * length)[:length]
        one_token = SamplingConfig(max_new_tokens=1)
        cold = self.llm.generate([prompt], one_token)[0].cached_tokens or 0
        warm = self.llm.generate([prompt], one_token)[0].cached_tokens or 0
        return warm > cold


def _are_plausible(steps: Sequence[Logprobs], min_tokens: int) -> bool:
    """Return whether each step has `min_tokens` logprobs whose probabilities sum to at most 1.

    The sums must also vary, as a constant such as 0 is how some engines say that they have none.
    """
    totals = [sum(math.exp(min(logprob, 1)) for logprob in step.values()) for step in steps]
    return (
        all(0 < total < 1.01 for total in totals)
        and all(len(step) >= min_tokens for step in steps)
        and len(set(totals)) > 1
    )
