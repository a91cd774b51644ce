"""The chat suite on a real llama.cpp. It forces the output, so one layer of the model will do."""

import contextlib
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_trtllm.backends.openai.backend import OpenAIBackend
from pytest_trtllm.runner.flow import examine
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.chat.task import Chat
from pytest_trtllm.tasks.task import JudgeInputs
from tests.support import chat_model, llama_cpp, models

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def verdict(tmp_path_factory):
    # As in Qwen's templates, the system prompt shows the markup, which the forcing must allow for.
    shown = "these tools, each within <tool_call></tool_call> tags:"
    template = chat_model.TEMPLATE.replace("these tools:", shown)
    model = chat_model.write(tmp_path_factory.mktemp("chat") / "model", template)
    llama_cpp.write_gguf(model, weights := model / "one-layer.gguf", "float32", layers=1)

    def judged(*flags):
        fields = {"checkpoint": str(weights), "server": llama_cpp.server_command(*flags)}
        deployment = models.deployment(model, backend="openai", dtype="float16", **fields)
        with contextlib.closing(OpenAIBackend(replace(deployment, weights_dir=weights))) as llm:
            inputs = JudgeInputs(Reference((), {}, {}), None, 0.01)
            return examine(llm, Chat(Path()), inputs).verdict()

    return judged


def broken_parts(verdict):
    return [name for name, status in verdict.data["parts"].items() if status == "broken"]


def test_a_healthy_server_passes(verdict):
    found = verdict()
    assert (found.status, [*found.data["parts"].values()]) == ("passed", ["held"] * 8), found
    assert "tool parser passed: tested in 2 of the replies" in found.details


def test_missing_parsers_are_a_regression(verdict):
    found = verdict("--skip-chat-parsing")
    assert broken_parts(found) == ["tool parser", "reasoning parser"], found


def test_another_template_is_a_regression_and_so_is_the_parser_that_follows_from_it(verdict):
    other = chat_model.TEMPLATE.replace("tool_call>", "call>").replace("may call", "have")
    found = verdict("--chat-template", other)
    assert broken_parts(found) == ["prompt", "tool parser"], found
    assert "' have these tools' in place of" in str(found)
