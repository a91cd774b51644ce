"""A default that has changed gives way to a reference that was recorded under the old one."""

import io
import json

import pytest

from pytest_trtllm import Drift, Similarity
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.runner.session import Session
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks import suites
from pytest_trtllm.tasks.workloads import long
from tests.support import models


@pytest.mark.parametrize("kind", ["long", Drift, Similarity])
def test_an_old_reference_still_serves(tmp_path, smollm, kind):
    rows = (json.dumps({"model": "m", "prompt": f"Request {n}"}) for n in range(300))
    (log := tmp_path / "log.jsonl").write_text("\n".join(rows))
    if kind == "long":
        old, new = long.from_config(max_length=4608)[0], long.from_config()[0]
    else:
        old, new = kind.from_file(log, samples="all"), kind.from_file(log)

    def key_of(task):
        session = Session(Settings(references=[tmp_path]), io.StringIO())
        return session.bind(models.deployment(smollm), task)[1], session.references

    key, references = key_of(old)
    assert key_of(new)[0] != key
    references.save(key, Reference((), {}, {}))
    assert key_of(new)[0] == key


def test_the_first_releases_summaries_serve_until_all_are_recorded(tmp_path, t5):
    [task] = suites.tasks("summarization", {}, tmp_path)

    def bound(**settings):
        session = Session(Settings(references=[tmp_path], **settings), io.StringIO())
        return *session.bind(models.deployment(t5), task), session

    *_, session = bound()
    [key] = session.keys(models.deployment(t5), task.earlier)
    assert key.stem.endswith("summarization.c5e31cc0")  # as the release stored it
    session.references.save(key, Reference((), {}, {}))
    assert [len(bound(record=record)[0].items) for record in (False, True)] == [24, 48]
