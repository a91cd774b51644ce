"""The docs' examples run, their links lead somewhere, and their tables of rules are whole."""

import json
import re
import shlex
import shutil
from string import Template

import pytest

import pytest_trtllm
from benchmarks import false_alarms, workloads
from benchmarks.audit import tables as audit_tables
from benchmarks.detection import tables as detection
from benchmarks.direction import tables as direction
from benchmarks.media import table as media
from benchmarks.real_bugs import tables as real_bugs
from benchmarks.whole_runs import tables as whole_runs
from pytest_trtllm.gates import baseline_rules
from pytest_trtllm.plugin import options
from pytest_trtllm.tasks.audit import rules as audit
from pytest_trtllm.tasks.drift import segments
from pytest_trtllm.tasks.drift.rules import RULES
from pytest_trtllm.tasks.similarity import rules as similarity
from pytest_trtllm.tasks.speculation import rules as acceptance
from tests.runner.test_config import cases
from tests.support.examples import install
from tests.support.models import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Under a bundled model's name, pythia-14m would count as that model with changed files.
OWN_REFERENCES = "--trtllm-references=references"
MORE_FIGURES = ROOT / "benchmarks/README.md"
CITIES = ["Oslo", "Paris", "Rome", "Berlin", "London", "Madrid", "Tokyo", "Boston"] * 6


def examples(language):
    return [
        (f"{page.stem.replace('-', '_')}_{number}", block)
        for page in PAGES
        for number, block in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
        )
    ]


@pytest.fixture
def reader(project):
    """A project with the files that the examples name."""
    project.write(
        "prompts.txt", "My order has not\nTo reset a password,\nMa carte est\nimport os\n"
    )
    project.write("prod.yaml", {"enable_chunked_prefill": True})
    for name in ("support.jsonl", "japanese.jsonl"):
        project.write(name, json.dumps({"prompt": "東京は", "expected": "日本"}))
    rows = [
        {"prompt": f"{n}. " + f"{city}, " * 5 + city, "city": city} for n, city in enumerate(CITIES)
    ]
    project.write("capitals.jsonl", "\n".join(map(json.dumps, rows)))
    project.write(
        "references/mmlu.yaml", {"meta-llama/Llama-3.1-8B-Instruct": [{"accuracy": 68.0}]}
    )
    return project


@pytest.mark.parametrize(("name", "text"), examples("yaml"), ids=dict(examples("yaml")))
def test_a_config_example_gives_tests(reader, pythia, name, text):
    for adapter in re.findall(r"adapters/\w+", text):
        pytest_trtllm.make_adapter(reader.folder / adapter, pythia, seed=1)
    assert cases(reader.write(f"{name}.yaml", text))


def test_the_python_examples_record_and_pass(reader, pythia):
    """pythia-14m answers to every model's name here, as larger ones take minutes to record."""
    for name, text in examples("python"):
        reader.write(f"test_{name}.py", text)
        for model in re.findall(r'mark\.llm\(\s*"([^"]+)"', text):
            shutil.copytree(pythia, reader.folder / "models" / model, dirs_exist_ok=True)
    outcome = reader.pytest(
        "-m",
        "accuracy",
        "--trtllm-backend=transformers",
        "--trtllm-record",
        OWN_REFERENCES,
        LLM_MODELS_ROOT="models",
    )
    assert (outcome.code, outcome.statuses) == (0, ["recorded"] * len(examples("python"))), outcome


def anchors(page):
    titles = re.findall("^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", [*PAGES, MORE_FIGURES], ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text(encoding="utf-8")
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    assert set(re.findall(r"--trtllm-[a-z-]*[a-z]", text)) <= set(
        map(options.flag, options.OPTIONS)
    )


def test_the_benchmarks_tables_are_those_of_the_stored_rows():
    page = "".join(one.read_text(encoding="utf-8") for one in (*PAGES, MORE_FIGURES))
    tables = [media.verdicts(), workloads.limits()]
    for benchmark in (detection, direction, audit_tables, real_bugs, whole_runs, false_alarms):
        assert benchmark.tables()
        tables += benchmark.tables()
    assert [table for table in tables if table not in page] == []


@pytest.mark.parametrize(
    ("page", "rules"),
    [
        ("gates", RULES),
        ("audit-method", audit.RULES),
        ("audio", segments.RULES),
        ("references", (*baseline_rules.OBJECTIONS, *similarity.OBJECTIONS)),
        ("server-support", acceptance.RULES),
    ],
)
def test_the_tables_of_rules_are_those_of_the_code(page, rules):
    table = "".join(f"| `{rule.name}` | {rule.kind} | {rule.when} |\n" for rule in rules)
    assert f"|---|\n{table}\n" in (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")


def test_the_readmes_jobs_reach_their_verdicts(project, pythia):
    """With pythia-14m as the model. tests/exports, tests/vllm and tests/tasks/audit do the rest."""
    shutil.copytree(pythia, project.folder / "models/SmolLM2-135M-Instruct")
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    named = dict(re.findall(r"^(\w+)=(\S+)", text, re.M))
    project.write(*re.search("^echo '(.*)' > (.*)", text, re.M).group(2, 1))
    lines = [
        x
        for x in re.findall("^pytest-trtllm (.*)", text, re.M)
        if not re.search("export|url|audit", x)
    ]
    words = (shlex.split(Template(line).substitute(named), comments=True) for line in lines)
    commands = [[*command, OWN_REFERENCES] if command[0] == "run" else command for command in words]
    outcomes = [project.command(*command, LLM_MODELS_ROOT="models") for command in commands]
    assert [outcome.code for outcome in outcomes] == [0, 0, 0, 1], outcomes
    assert "NOT WORSE" in outcomes[2].text
    assert "the RoPE base acts like" in (project.folder / "failed/summary.md").read_text()


def test_the_example_rule_passes_and_finds_a_fault(project, pythia):
    _, environment = install(project, "A new rule")
    flags = ["test_first_token.py", "--trtllm-backend=transformers"]
    outcome = project.pytest(*flags, **environment)
    assert (outcome.code, outcome.statuses) == (0, ["passed"]), outcome
    project.write("broken.yaml", {"fault": "int8-weights"})
    flags += ["--trtllm-model=EleutherAI/pythia-14m", "--trtllm-options=broken.yaml"]
    outcome = project.pytest(*flags, **environment)
    assert outcome.statuses == ["regression"], outcome
    assert "first-token" in [one["rule"] for one in outcome.results[0]["data"]["findings"]]


def test_the_example_suite_passes_and_finds_a_fault(project, pythia, cold):
    """A warm process would have listed the installed suites already."""
    [command], environment = install(project, "A new suite")
    command.append("--trtllm-report=report")
    outcome = project.command(*command, **environment)
    assert (outcome.code, outcome.statuses) == (0, ["passed"]), outcome
    assert outcome.results[0]["case"] == "test_repeats[pythia-14m-float32]"
    project.write("broken.yaml", {"fault": "bad-row"})
    outcome = project.command(*command, "--trtllm-options=broken.yaml", **environment)
    assert (outcome.code, outcome.statuses) == (1, ["regression"]), outcome
