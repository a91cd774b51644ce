"""Fixtures that put OpenAIBackend in front of a server."""

import contextlib
import dataclasses

import pytest

from pytest_trtllm.backends.openai import client
from pytest_trtllm.backends.openai.backend import OpenAIBackend

from . import models
from .openai_servers import serving


@pytest.fixture
def connect(smollm, monkeypatch):
    """`connect(app, **spec)` serves `app`, if given, and loads a backend for it."""
    monkeypatch.setattr(client, "RETRY_PAUSES", (0.01, 0.01, 0.01))
    monkeypatch.delenv("TRTLLM_TEST_API_KEY", raising=False)

    def load(app=None, **fields):
        if app:
            fields["url"] = stack.enter_context(serving(app)) + fields.get("url", "")
        deployment = models.deployment(smollm, backend="openai", **fields)
        if "checkpoint" in fields:
            deployment = dataclasses.replace(deployment, weights_dir=fields["checkpoint"])
        return stack.enter_context(contextlib.closing(OpenAIBackend(deployment)))

    with contextlib.ExitStack() as stack:
        yield load
