"""Whisper behind a transcription route, with a mock that answers from the embedded engine."""

from contextlib import contextmanager

import pytest

from pytest_trtllm import Request
from pytest_trtllm.backends.openai.backend import OpenAIBackend
from pytest_trtllm.core.audio import FIRST_TIMESTAMP, NO_TIMESTAMPS, transcription_prompt
from pytest_trtllm.core.errors import Unsupported
from pytest_trtllm.tasks.task import DATA
from tests.support import models
from tests.support.openai_servers import serving
from tests.support.speech import Transcriber

pytestmark = pytest.mark.slow
CLIP = DATA / "clips" / "dinner.flac"


@contextmanager
def served(bench, app):
    with serving(app) as url:
        fields = {"backend": "openai", "url": url, "options": {"concurrency": 1}}
        yield OpenAIBackend(models.deployment(bench.folder, dtype="float32", **fields))


@pytest.fixture(scope="module")
def healthy(bench):
    """Its replies are computed once."""
    app, replies = Transcriber(bench.engine()), {}
    reply = app.reply
    app.reply = lambda form: replies.get(key := str(form)) or replies.setdefault(key, reply(form))
    return app


def edited(healthy, edit):
    """A server whose `edit(number, segments)` changes each reply's segments."""
    app = Transcriber(healthy.backend)
    app.reply = lambda form: {
        "text": "",
        "segments": edit(len(app.forms), healthy.reply(form)["segments"]),
    }
    return app


def shifted(segments, nats):
    return [entry | {"avg_logprob": entry["avg_logprob"] - nats} for entry in segments]


def rules_of(verdict):
    return [finding["rule"] for finding in verdict.data["findings"]]


def test_a_healthy_server_passes_on_its_segments(bench, healthy):
    with served(bench, healthy) as llm:
        verdict = bench.judge(llm)
    assert verdict.status == "passed", verdict
    assert "44 segments" in verdict.summary
    assert CLIP.read_bytes() in [form["file"] for form in healthy.forms]
    assert {form["language"] for form in healthy.forms} == {b"en", b"de", b"es"}


def test_a_damaged_encoder_fails(bench):
    with served(bench, Transcriber(bench.engine("scaled-encoder-matrix"))) as llm:
        verdict = bench.judge(llm)
    assert "segments-over-margin" in rules_of(verdict), verdict


@pytest.mark.parametrize(
    ("edit", "rule"),
    [
        (lambda _, segments: shifted(segments, 0.01), "segments-over-margin"),
        (lambda number, segments: shifted(segments, float(number <= 2)), "segment-outlier"),
        (lambda number, segments: segments if number % 2 else [], "lost-segment"),
    ],
)
def test_right_tokens_do_not_excuse_wrong_segments(bench, healthy, edit, rule):
    with served(bench, edited(healthy, edit)) as llm:
        verdict = bench.judge(llm)
    assert (verdict.status, rules_of(verdict)) == ("regression", [rule]), verdict


def test_a_baseline_sets_the_segments_floors(bench, healthy):
    with served(bench, edited(healthy, lambda _, segments: shifted(segments, 0.01))) as llm:
        baseline, _ = bench.accept(llm, "quantised")
        assert bench.judge(llm, baseline).status == "passed"
    with served(bench, edited(healthy, lambda _, segments: shifted(segments, 0.1))) as llm:
        assert rules_of(bench.judge(llm, baseline)) == ["segments-over-margin"]


def test_a_plain_server_gives_texts_and_no_verdict_on_drift(bench, healthy):
    with served(bench, Transcriber(healthy.backend, owner="someone")) as llm:
        assert llm.generate([Request(audio=CLIP)])[0].text.startswith("w")
        assert "similarity" in bench.judge(llm).summary


def test_a_prompt_that_the_route_cannot_stand_for_is_refused(bench, healthy):
    untimed = transcription_prompt().replace(FIRST_TIMESTAMP, NO_TIMESTAMPS)
    with served(bench, healthy) as llm:
        assert llm.generate([Request(untimed, audio=CLIP)])[0].text
        with pytest.raises(Unsupported, match="no token ids"):
            llm.generate([Request(untimed, audio=CLIP, needs_text=False)])
        with pytest.raises(Unsupported, match="no other prompt"):
            llm.generate([Request(transcription_prompt() + " w3", audio=CLIP)])
