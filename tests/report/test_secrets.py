"""Tokens and keys reach nothing that a run prints or writes."""

import shlex

import pytest

from pytest_trtllm.core.redaction import Secrets
from pytest_trtllm.tasks.task import request_name

from ..pool.node import Node
from .samples import result_of, texts

HUB = "hf_" + "hunter2" * 5
# It tells all that it knows, without the names that would give it away.
LAUNCHER = """#!/bin/sh
echo "starting with $1 and $2; $HF_TOKEN; $MY_LOGIN; $MY_PROXY" | sed 's/--api-key//'
echo '##[error]from the log'
shift 2
exec "$@"
"""


@pytest.mark.parametrize("workers", ["0", "1"])
@pytest.mark.slow
def test_a_run_shows_none_wherever_they_come_from(tmp_path, workers):
    node = Node(tmp_path)
    options = {"headers": {"Authorization": "Bearer hunter2-header"}, "api_key_env": "MY_LOGIN"}
    node.job("crash", "crash", options=options)
    node.job("refusal", f"hunter2-header,{HUB}", options=options)
    node.job("healthy", engine="shared")
    wrong = "llm_reference.check(llm, Similarity(['0'], expected=['hunter2-environment']))"
    node.job("regression", body=f"from pytest_trtllm import Similarity; {wrong}", engine="shared")
    own = "print(llm.spec); assert llm.spec.options == {}"
    node.job("own", body=own, options={"password": "hunter2-option"})
    node.job("skip", body="pytest.skip(os.environ['HF_TOKEN'])")
    script = tmp_path / "launch"
    script.write_text(LAUNCHER)
    script.chmod(0o755)
    run = node.pytest(
        f"--trtllm-launcher={script} --api-key hunter2-launcher",
        *("-n", workers, "--junitxml=run/junit.xml", "-o", "junit_logging=all", "--showlocals"),
        HF_TOKEN="hunter2-environment",
        MY_LOGIN="hunter2-login",
        MY_PROXY="http://me:hunter2-url@localhost",
    )
    expected = ["engine error", "passed", "failed", "engine error", "regression", "skipped"]
    assert [status for _, status in sorted(run.statuses.items())] == expected, run
    files = {path.name: path.read_text(encoding="utf-8") for path in (tmp_path / "run").iterdir()}
    assert len(files) == 4
    for name, text in {"terminal": run.text, **files}.items():
        assert [line for line in text.splitlines() if "hunter2" in line] == [], name
        assert name == "summary.md" or "starting with  and ***; ***; ***; http://***@" in text
    assert "##[" not in run.text
    rerun = next(line for line in run.text.splitlines() if line.startswith("To run it again"))
    assert f"--trtllm-launcher={script} --api-key ***" in shlex.split(rerun)


def test_a_wrong_flag_is_not_quoted_with_its_secret(project):
    outcome = project.run("--trtllm-launcher=env API_KEY=hunter2 'unclosed")
    assert (outcome.code, "No closing quotation" in outcome.text) == (4, True)
    assert "hunter2" not in outcome.text


def test_a_models_own_code_is_left_alone():
    code = "sorted(rows, key=len); login(password='example', eos_token='<end>')"
    hidden = Secrets().result(result_of(texts("other", code), details=[f"other {HUB}"]))
    assert hidden.data["samples"][0]["actual"] == code
    assert hidden.details == ["other ***"]


def test_half_a_secret_does_not_survive_a_cut(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", key := "hunter2" * 5)
    excerpts = [
        request_name(0, f"Why is this one refused: {HUB}"),
        request_name(0, "Connect me to postgres://me:hunter2hunter2@db"),
        request_name(0, f"Why is this one refused: {key}"),
        f"the reply is {key!r:.20}; check it",
        f"a tool's own excerpt: {HUB[:15]}...",
        str(texts("other", "a " * 141 + HUB)),
    ]
    assert [text for text in map(Secrets().hide, excerpts) if "hunter" in text] == []


@pytest.mark.parametrize("unit", ["-", "a", "a:", "://", "://a:", "key=", "--key", "'"])
def test_a_long_line_without_a_secret_does_not_hang(unit):
    """Patterns that backtrack would take hours on these."""
    assert Secrets().hide(f"{unit * 20_000} the end").endswith(" the end")
