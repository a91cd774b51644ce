"""Nothing that a run writes gives away a request log's text. The log here is model-written."""

import ast
import json
import re
import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

from pytest_trtllm import Drift, Similarity
from pytest_trtllm.core.errors import Regression
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.store import references
from pytest_trtllm.tasks import logged_prompts, suites

from ..support import models
from ..support.bench import Bench, key_of
from ..support.project import Project

HUB_TOKEN = "hf_" + "Qx7vB" * 7
PASSWORD = "Tr0ub4dor&3"
# No rule knows this for a secret, and the model goes on repeating it.
NAME = "Ingrid Solheim"
PRIVATE = (HUB_TOKEN[3:13], PASSWORD[:6], "Solheim", "overdraft")
PROMPTS = [
    f"{HUB_TOKEN}\n" * 3,
    f"My password is {PASSWORD} and my overdraft",
    f"{NAME}, " * 6,
    *(f"The overdraft of {NAME} is {amount} crowns. The overdraft of" for amount in (12, 340, 56)),
]


@pytest.fixture(scope="module")
def tokenizer(pythia):
    return models.Tokenizer(str(pythia))


def write_log(folder, tokenizer):
    # Nothing can mask a credential in token ids, and the model copies this one too.
    prompts = [*PROMPTS, list(tokenizer.encode(PROMPTS[0]))]
    rows = [{"path": "/v1/completions", "request": {"prompt": prompt}} for prompt in prompts]
    path = folder / "log.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def readings(value, tokenizer):
    """Yield each text that a JSON value spells: by its token ids, or by a column of a table."""
    if isinstance(value, dict):
        value = [*value.values()]
    if not isinstance(value, list | tuple):
        return
    rows = [[*item] for item in value if isinstance(item, list | tuple | dict)]
    for items in (value, *zip(*rows, strict=False)):
        yield tokenizer.decode([item for item in items if type(item) is int])
        yield "".join(item for item in items if isinstance(item, str))
    for item in value:
        yield from readings(item, tokenizer)


def leaks(folder, tokenizer, *own_files):
    """Return each file under the folder that has private text, with that text."""
    leaked = set()
    for path in folder.rglob("*"):
        if not path.is_file() or path.name in own_files or path.suffix == ".safetensors":
            continue
        texts = [path.read_text(encoding="utf-8", errors="replace")]
        if path.suffix == ".json":
            texts += readings(json.loads(texts[0]), tokenizer)
        elif path.suffix == ".py":
            [calls] = re.findall(r"^CALLS = (\[.*?^\]|'.*?')$", texts[0], re.M | re.S)
            texts += readings(ast.literal_eval(calls), tokenizer)
        elif path.suffix == ".html":
            texts.append(re.sub(r"<[^>]*>", "", texts[0]))
        leaked |= {(path.name, word) for word in PRIVATE for text in texts if word in text}
    return leaked


@pytest.fixture
def damaged(pythia, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "damaged"
    shutil.copytree(pythia, folder, copy_function=shutil.copyfile)
    weights = load_file(folder / "model.safetensors")
    weights["gpt_neox.layers.3.attention.dense.weight"][:] = 0
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_no_file_of_a_run_holds_a_logs_text(tmp_path, pythia, damaged, tokenizer):
    project, log = Project(tmp_path), write_log(tmp_path, tokenizer)
    row = {"model": str(pythia), "name": "pythia", "backend": "transformers", "dtype": "float32"}
    row |= {"prompts": log.name, "suites": ["drift", "similarity"]}
    project.write("healthy.yaml", {"models": [row]})
    project.write("damaged.yaml", {"models": [row | {"checkpoint": str(damaged)}]})
    cache = {"TRTLLM_TEST_CACHE": tmp_path / "cache"}

    def run(name, config, *flags):
        outcome = project.run(
            f"--trtllm-config={config}", f"--junitxml={name}.xml", *flags, **cache
        )
        project.write(f"{name}.log", outcome.text)
        (tmp_path / "report").rename(tmp_path / name)
        return outcome

    recorded = run("recorded", "healthy.yaml", "--trtllm-record", "--trtllm-accept")
    assert recorded.statuses == ["recorded"] * 2, recorded
    failed = run("failed", "damaged.yaml")
    assert failed.statuses == ["regression"] * 2, failed
    bisected = project.command("bisect", "--trtllm-config=damaged.yaml", "-m", "drift", **cache)
    project.write("bisected.log", bisected.text)
    [script] = tmp_path.glob("reproduce-*.py")

    assert len([*tmp_path.glob("references/*/*.json")]) == 4
    assert leaks(tmp_path, tokenizer, log.name) == set()
    for name in ("failed/summary.md", "failed.xml"):
        assert re.search(r"request \d \(log.jsonl, line \d\)", (tmp_path / name).read_text())

    with log.open("a") as file:
        file.write('\n{"prompt": "A log grows."}')
    assert project.python(script).code == 1
    log.write_text("Another log")
    assert project.python(script).code == 2


@pytest.mark.parametrize("suite", ["drift", "similarity", "lora", "speculation"])
def test_every_task_with_a_reference_knows_that_its_prompts_are_logged(tmp_path, tokenizer, suite):
    log = write_log(tmp_path, tokenizer)
    for task in suites.tasks(suite, {"prompts": log.name}, tmp_path):
        assert task.request_log == log
        assert all(request.origin.startswith("log.jsonl, line") for request in task.requests)


@pytest.fixture(scope="module")
def bench(pythia, tokenizer, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), tokenizer)
    return Bench(pythia, Drift.from_file(log, max_new_tokens=12))


def stored(bench, folder):
    key, store = key_of(bench.folder, "pythia", bench.task), references.References([folder])
    path = store.save(key, bench.reference)
    return key, store.find(key), path


def test_credentials_are_masked_before_anything_runs(bench):
    assert [request.prompt for request in bench.task.requests[:2]] == [
        "***\n" * 3,
        "My password is *** and my overdraft",
    ]
    assert "in 2 of the 7 prompts" in bench.task.notices[-1]


def test_a_stored_reference_comes_back_whole(bench, tokenizer, tmp_path):
    # Without sealing, the ids that the model generated would give these away.
    generated = " ".join(readings([row["ids"] for row in bench.reference.rows], tokenizer))
    assert HUB_TOKEN[3:13] in generated
    assert "Solheim" in generated
    key, reference, path = stored(bench, tmp_path)
    restored = logged_prompts.with_prompts(reference, key, bench.task, bench.engine())
    for row, recorded in zip(restored.rows, bench.reference.rows, strict=True):
        assert {name: row[name] for name in recorded} == recorded
    assert restored.checksum == references.read(path).reference.checksum
    assert logged_prompts.notices(restored, bench.task) == []


def test_a_plain_reference_serves_and_keeps_its_baselines_when_sealed(bench, tokenizer, tmp_path):
    key, store = key_of(bench.folder, "pythia", bench.task), references.References([tmp_path])
    store.save(replace(key, logged=False), bench.reference)
    plain = store.find(key)
    assert {word for _, word in leaks(tmp_path, tokenizer)} >= {"Solheim", "overdraft"}
    assert logged_prompts.with_prompts(plain, key, bench.task, None) is plain
    assert [notice.kind for notice in logged_prompts.notices(plain, bench.task)] == ["notice"]
    store.save(key, plain)
    assert plain.checksum in store.find(key).checksums
    assert leaks(tmp_path, tokenizer) == set()


def test_a_changed_tokenisation_is_a_regression(bench, tmp_path, monkeypatch):
    key, reference, _ = stored(bench, tmp_path)
    llm = bench.engine()
    # If only our own tokenizer is wrong, as it may be beside a server, the engine gives the ids.
    monkeypatch.setattr(llm, "prompt_ids", lambda request: [1, 2])
    restored = logged_prompts.with_prompts(reference, key, bench.task, llm)
    assert restored.rows[0]["prompt"] == bench.reference.rows[0]["prompt"]
    monkeypatch.setattr(models.Tokenizer, "prompt_ids", lambda self, request: (1, 2))
    with pytest.raises(Regression, match=r"request 0 \(log.jsonl, line 1\)"):
        logged_prompts.with_prompts(reference, key, bench.task, llm)


@pytest.mark.parametrize("kind", [Drift, Similarity])
def test_a_token_in_a_written_prompt_or_in_an_output_is_not_stored(
    pythia, tokenizer, tmp_path, kind
):
    prompts = [PROMPTS[0], tokenizer.encode(PROMPTS[0]), "The ferry leaves at"]
    bench = Bench(pythia, kind(prompts, max_new_tokens=20))
    _, reference, path = stored(bench, tmp_path)
    assert ["ids" in row for row in references.read(path).reference.rows] == [True, False, True]
    assert [row["ids"] for row in reference.rows] == [row["ids"] for row in bench.reference.rows]
    verdict = bench.verdict("lost-head")
    (tmp_path / "verdict.json").write_text(json.dumps(thaw(verdict)))
    assert leaks(tmp_path, tokenizer) == set()
