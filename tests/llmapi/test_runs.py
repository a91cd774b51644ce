"""Ported tests in a run of pytest: their engines, the flags, and what the reports say."""

import pytest

FAKE = "--trtllm-backend=fake"
HEADER = "import pytest\nfrom pytest_trtllm import SamplingParams\n"


def saying(name="test_it", call="'m'", word="good", marks=()):
    """The source of a test that passes if the engine of `llm_class(call)` writes `word`."""
    return "".join(f"@pytest.mark.{mark}\n" for mark in marks) + (
        f"def {name}(llm_class):\n"
        f"    with llm_class({call}) as llm:\n"
        "        output = llm.generate('Say', SamplingParams(max_tokens=4))\n"
        f"    assert output.outputs[0].text == {word!r}\n"
    )


def write(project, *tests):
    project.write("test_own.py", "\n".join((HEADER, *tests)))


def rows(outcome, *names):
    return [tuple(result[name] for name in names) for result in outcome.results]


@pytest.fixture
def project(inline):
    inline.write("pytest.ini", "[pytest]\n")
    for name, word in (("m", "good"), ("other", "good"), ("broken", "xxxx")):
        inline.model(name, word)
    return inline


def test_a_test_that_generated_counts_as_having_run(project):
    own = "@pytest.mark.llm('m')\ndef test_fixture(llm):\n    assert llm.generate('Say').outputs"
    write(project, "pytestmark = pytest.mark.accuracy", own, saying())
    outcome = project.pytest(FAKE, "-m", "accuracy")
    assert outcome.code == 0, outcome
    assert sorted(rows(outcome, "status", "summary", "model", "backend", "tokens")) == [
        ("ran", "own assertions only", "m", "fake", tokens) for tokens in (4, 32)
    ]
    assert "PASSED (own assertions only)" in outcome.text
    for report in ("summary.md", "report.html"):
        assert (project.folder / "report" / report).read_text().count("own assertions only") > 2


@pytest.mark.parametrize(
    ("body", "flag"),
    [
        ("llm_class('m').shutdown()", "-maccuracy"),
        ("llm_class('m').generate_async('Say')", "-maccuracy"),
        ("assert llm_class('m').generate([]) == []", "-maccuracy"),
        ("with pytest.raises(ValueError): llm_class('m').generate('')", "-maccuracy"),
        ("pass", "--trtllm-model=m"),
    ],
)
def test_a_test_that_generated_no_token_does_not(project, body, flag):
    mark = "@pytest.mark.accuracy" if flag == "-maccuracy" else ""
    write(project, f"{mark}\ndef test_it(llm_class):\n    {body}")
    outcome = project.pytest("test_own.py", FAKE, flag)
    assert (outcome.code, rows(outcome, "summary")) == (1, [("generated no token",)]), outcome
    assert "NOTHING COMPARED" in outcome.text


def test_neighbours_share_loads_and_an_import_of_llm_is_enough(project):
    shared = """
from pytest_trtllm import LLM

@pytest.fixture(scope="module")
def kept():
    with LLM("m") as llm:
        yield llm

def test_first(kept):
    assert kept.generate("Say").outputs[0].text.startswith("good")

def test_nothing():
    pass

def test_second(kept):
    assert kept.generate("Say").outputs[0].length == 32
"""
    others = saying("test_other", "'other', dtype='float16'"), saying("test_back")
    write(project, shared, saying(), *others)
    outcome = project.pytest(FAKE)
    assert outcome.code == 0, outcome
    assert rows(outcome, "model", "configuration", "tokens") == [
        *[("m", "auto", 32), ("", "", 0), ("m", "auto", 32), ("m", "auto", 4)],
        *[("other", "float16", 4), ("m", "auto", 4)],
    ]
    # The engine of m is unloaded after a test that used only another.
    assert len(outcome.report["loads"]) == 3


@pytest.mark.slow
def test_they_run_under_xdist(project):
    marked = [saying(f"test_{index}", marks=["llm('m')"]) for index in range(3)]
    write(project, *marked, saying("test_broken", "'broken'"))
    outcome = project.pytest(FAKE, "-n", "2")
    assert sorted(rows(outcome, "status", "model")) == [("failed", "broken"), *[("ran", "m")] * 3]
    assert (outcome.code, len(outcome.report["loads"])) == (1, 2)


def test_a_failed_assertion_is_a_comparison(project):
    write(project, saying(call="'broken'", marks=["accuracy"]))
    outcome = project.pytest(FAKE)
    assert (outcome.code, rows(outcome, "status", "tokens")) == (1, [("failed", 4)])
    assert "FAILED: 1 test failed with own assertions only.\n" in outcome.text


def test_the_flags_and_markers_are_honoured_or_refused(project):
    write(
        project,
        saying("test_flags", word="flag"),
        saying("test_folder", repr(str(project.folder / "m")), "flag", ["parallel(tp=2)"]),
        saying("test_override", "'m', None, 'auto', False, False, 1", "flag", ["parallel(tp=2)"]),
        saying("test_other_dtype", "'m', dtype='bfloat16'"),
        saying("test_other_option", "'m', word='call'"),
        saying("test_other_model", "'other'"),
        saying("test_marked", "'other'", marks=["llm('other')"]),
        saying("test_elsewhere", marks=["llm(backends=['tensorrt-llm'])"]),
    )
    project.write("options.yaml", {"word": "flag"})
    flags = "--trtllm-model=m --trtllm-checkpoint=broken --trtllm-dtype=fp16"
    outcome = project.pytest("test_own.py", FAKE, *flags.split(), "--trtllm-options=options.yaml")
    results = {result["test"].rpartition("::test_")[2]: result for result in outcome.results}
    assert {name: result["status"] for name, result in results.items()} == {
        **dict.fromkeys(("flags", "folder", "override", "marked"), "ran"),
        **dict.fromkeys(("other_dtype", "other_option", "other_model"), "config error"),
        "elsewhere": "skipped",
    }, outcome
    names = ("flags", "folder", "override")
    labels = [results[name]["configuration"].rpartition("-")[0] for name in names]
    assert labels == ["broken-float16", "broken-float16-tp2", "broken-float16"]


def test_a_running_server_needs_no_share_of_memory(project):
    call = "'m', kv_cache_config={'free_gpu_memory_fraction': 0.4}"
    write(project, saying(call=call, word="page"))
    outcome = project.pytest(FAKE, "--trtllm-url=unused/page")
    assert (outcome.code, rows(outcome, "configuration")) == (0, [("auto",)]), outcome


def test_a_call_that_no_test_announced_is_an_error(project):
    write(project, "def test_it():\n    from pytest_trtllm import LLM\n    LLM('m')")
    outcome = project.pytest(FAKE)
    assert outcome.code == 1
    assert "give the test the fixture llm_class" in outcome.text
