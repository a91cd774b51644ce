"""Clips in prompt files and logs, the limits on them, and which tasks a speech model gets."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
import soundfile

from pytest_trtllm import Drift
from pytest_trtllm.backends.speech import SOXR_FILTER, resampled
from pytest_trtllm.core.audio import decoded, transcription_prompt
from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.formats.prompts import read_prompts
from pytest_trtllm.runner.session import Session
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.prompted import bundled_clips
from pytest_trtllm.tasks.task import DATA
from tests.support import models

CLIP = DATA / "clips" / "ferry.flac"


def encoded(samples, rate=8000, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def read_rows(folder, *rows):
    shutil.copy(CLIP, folder)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_prompts(folder / "rows.jsonl")


def test_a_row_gives_its_clip_language_and_transcript(tmp_path):
    url = "data:audio/flac;base64," + base64.b64encode(CLIP.read_bytes()).decode()
    first, second = read_rows(
        tmp_path, {"audio": "ferry.flac", "language": "de", "text": "Die Fähre"}, {"audio": url}
    )
    assert (first.prompt, first.expected) == (transcription_prompt("de"), "Die Fähre")
    assert (second.prompt, first.unread) == (transcription_prompt("en"), ())
    assert first.audio == second.audio
    assert first.audio[0].data == CLIP.read_bytes()


def test_a_table_may_have_nothing_but_clips(tmp_path):
    (tmp_path / "rows.csv").write_text(f"audio,language\n{CLIP},es\n")
    [row] = read_prompts(tmp_path / "rows.csv")
    assert (row.prompt, len(row.audio)) == (transcription_prompt("es"), 1)


def test_a_log_is_of_transcriptions_only_if_it_has_no_chats(tmp_path):
    body = {"file": "ferry.flac", "language": "de", "prompt": "a hint"}
    transcription = {"url": "/v1/audio/transcriptions", "body": body}
    [row] = read_rows(tmp_path, transcription)
    assert (row.prompt, row.origin) == (transcription_prompt("de"), "rows.jsonl, line 1")
    assert (len(row.audio), row.unread) == (1, ("prompt_as_a_hint",))
    voice = {"prompt": "Hello", "audio": {"voice": "alloy"}}
    [row] = read_rows(tmp_path, transcription, {"url": "/v1/completions", "body": voice})
    assert (row.prompt, row.audio, row.unread) == ("Hello", (), ("audio",))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (lambda: encoded(np.zeros(8000 * 3600, np.int16), kind="FLAC"), "longer than 30 seconds"),
        (lambda: encoded(np.zeros(8000))[:9000], "ends before its header says"),
        (lambda: CLIP.read_bytes()[:9000], "damaged"),
        (lambda: b"fLaC" + bytes(100), "damaged"),
        (lambda: encoded(np.zeros(0)), "no samples"),
        (lambda: encoded(np.full(9, np.nan), subtype="FLOAT"), "not numbers"),
        (lambda: encoded(np.zeros(9), rate=100), "100 Hz"),
        (lambda: encoded(np.zeros((9, 40))), "40 channels"),
        (lambda: b"plain text", "not in one of the audio formats"),
    ],
)
def test_an_unusable_clip_is_refused_by_name(tmp_path, data, problem):
    (tmp_path / "bad.wav").write_bytes(data())
    with pytest.raises(ConfigError, match=rf"line 1.*bad\.wav.*{problem}"):
        read_rows(tmp_path, {"audio": "bad.wav"})


def test_the_bundled_clips_vary():
    sounds = [decoded(row.audio[0]) for row in bundled_clips(None)]
    seconds = [len(sound.samples) / sound.rate for sound in sounds]
    assert {8000, 16_000, 44_100, 48_000} < {sound.rate for sound in sounds}
    assert {sound.samples.shape[1] for sound in sounds} == {1, 2}
    assert min(seconds) < 3 < 28 < max(seconds)


@pytest.mark.parametrize("low_pass", [(), (SOXR_FILTER,)])
def test_resampling_keeps_speech_and_removes_what_would_alias(low_pass):
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate) / rate)

    result = resampled(tone(1000, 44_100) + tone(13_000, 44_100), 44_100, 16_000, *low_pass)
    assert np.abs(result - tone(1000, 16_000))[200:-200].max() < 1e-3


def test_another_clip_makes_the_reference_stale(tmp_path):
    rows = [read_rows(tmp_path, {"audio": str(path)}) for path in (CLIP, CLIP.with_name("yes.wav"))]
    assert Drift(rows[0]).identity() != Drift(rows[1]).identity()


def test_a_speech_model_gets_the_clips_and_refuses_other_suites(whisper, pythia, tmp_path):
    session, deployment = Session(Settings(models_root=None), None), models.deployment(whisper)
    for suite in ("drift", "audit", "similarity"):
        [task] = suites.tasks(suite, {"max_new_tokens": 7}, tmp_path)
        requests = session.bind(deployment, task)[0].requests
        assert {(len(each.audio), each.sampling.max_new_tokens) for each in requests} == {(1, 7)}
    with pytest.raises(Unsupported, match="is a speech model"):
        session.bind(deployment, suites.tasks("ragged", {}, tmp_path)[0])
    with pytest.raises(Unsupported, match="needs a speech model"):
        session.bind(models.deployment(pythia), Drift(bundled_clips(None)))
