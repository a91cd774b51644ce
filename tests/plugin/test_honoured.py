"""Whatever a user wrote is honoured or refused. Real workers run the fake backend."""

from xml.etree import ElementTree

import pytest

from tests.support.planning import collected, verdicts

FAKE = "--trtllm-backend=fake"
CHECK = 'llm_reference.check({}, Similarity(["Say"], expected=["good " * 4]))'


def checking(*marks, name="test_it", llm="llm"):
    """The source of a test that passes if its engine writes `good`."""
    lines = [f"@pytest.mark.{mark}" for mark in marks]
    body = f"def {name}(llm, llm_factory, llm_reference):\n    {CHECK.format(llm)}\n"
    return "\n".join((*lines, body))


def write(project, *tests):
    header = "import pytest\nfrom pytest_trtllm import Similarity"
    project.write("tests/test_own.py", "\n".join((header, *tests)))


@pytest.fixture
def project(inline):
    inline.write("pytest.ini", "[pytest]\n")
    for name, word in (("m", "good"), ("other", "good"), ("broken", "xxxx")):
        inline.model(name, word)
    inline.write("accuracy.yaml", {"models": [{"model": "m", "checkpoint": "broken"}]})
    write(inline, "def test_unit(): pass")
    return inline


def run_with_reports(project, *arguments):
    """Also asserts that every report says what the exit status does."""
    outcome = project.pytest(*arguments, "--junitxml=junit.xml")
    summary = (project.folder / "report/summary.md").read_text()
    suite = ElementTree.parse(project.folder / "junit.xml").find("testsuite")
    failed = {
        "summary.md": any(word in summary for word in ("FAILED", "INCOMPLETE", "NOTHING COMPARED")),
        "junit": suite.get("errors") != "0" or suite.get("failures") != "0",
    }
    assert failed == dict.fromkeys(failed, outcome.code != 0), outcome
    return outcome


@pytest.mark.parametrize("own", ["def test_unit(): pass", checking("llm('other')")])
@pytest.mark.parametrize(
    "flags", ["--trtllm-config=accuracy.yaml", "--trtllm-model=m --trtllm-checkpoint=broken"]
)
def test_test_paths_that_leave_out_what_was_asked_for_are_refused(project, flags, own):
    write(project, own)
    outcome = run_with_reports(project, "tests", FAKE, *flags.split())
    assert outcome.code == 4
    assert f"no collected test uses {flags.partition('=')[0]}" in outcome.text


@pytest.mark.slow
def test_they_are_refused_under_xdist_too(project):
    outcome = run_with_reports(project, "tests", "--trtllm-config=accuracy.yaml", "-n", "1")
    assert outcome.code not in (0, 5)
    assert "no collected test uses --trtllm-config" in outcome.text


@pytest.mark.parametrize(
    "flags",
    [
        "--trtllm-config=accuracy.yaml -k unit",
        "--trtllm-model=m -k unit",
        "tests --trtllm-record -k unit",
        "tests --trtllm-accept",
        "tests --trtllm-model=m",
        "tests --trtllm-model=m --trtllm-checkpoint=broken",
    ],
)
def test_a_run_that_was_asked_to_compare_fails_without_a_comparison(project, flags):
    write(project, "def test_unit(): pass", "@pytest.mark.llm('m')\ndef test_smoke(llm): pass")
    outcome = run_with_reports(project, FAKE, *flags.split())
    assert outcome.code == 1
    assert "NOTHING COMPARED" in outcome.text


@pytest.mark.parametrize("flags", ["-k unit", "-k smoke"])
def test_a_run_that_was_not_asked_to_compare_passes_in_every_report(project, flags):
    project.write("pytest.ini", "[pytest]\ntrtllm_config = accuracy.yaml\n")
    write(project, "def test_unit(): pass", "@pytest.mark.llm('m')\ndef test_smoke(llm): pass")
    assert run_with_reports(project, "tests", FAKE, *flags.split()).code == 0


def test_a_failure_of_another_test_shows_in_the_reports(project):
    write(project, checking("llm('m')"), "def test_unit(): assert False")
    assert run_with_reports(project, FAKE).code == 1


def test_catching_a_regression_does_not_make_the_run_green(project):
    body = f"with pytest.raises(AssertionError): {CHECK.format('llm')}"
    write(project, f"@pytest.mark.llm('broken')\ndef test_it(llm, llm_reference):\n    {body}")
    outcome = run_with_reports(project, FAKE)
    assert (outcome.code, outcome.statuses) == (1, ["regression"])


@pytest.mark.parametrize("marks", [(), ("llm('m')",), ("llm('./m')",)])
def test_the_flags_reach_each_test_of_their_model(project, marks):
    write(project, checking(*marks), checking("llm('other')", name="test_other"))
    flags = ("--trtllm-checkpoint=broken", "--trtllm-dtype=fp16", "--trtllm-tp=2")
    outcome = project.pytest("tests", FAKE, "--trtllm-model=m", *flags)
    assert {(r["model"], r["configuration"], r["status"]) for r in outcome.results} == {
        ("m", "broken-float16-tp2", "regression"),
        ("other", "auto", "passed"),
    }
    assert "1 tests name another model" in outcome.text


@pytest.mark.parametrize(
    ("mark", "flag", "message"),
    [
        ("llm('m', dtype='float32')", "dtype=fp16", "dtype='float32', but --trtllm-dtype is fp16"),
        ("llm(dtype='float32')", "dtype=fp16,bf16", "but --trtllm-dtype is fp16,bf16"),
        ("llm('m', checkpoint='other')", "checkpoint=broken", "but --trtllm-checkpoint"),
        ("parallel(tp=2)", "tp=4", "tp=2, but --trtllm-tp is 4"),
        ("llm('m')", "dtype=fp16,bf16", "give one dtype"),
    ],
)
def test_a_marker_against_a_flag_is_refused_if_its_test_is_selected(project, mark, flag, message):
    write(project, checking(mark))
    flags = ("--trtllm-model=m", f"--trtllm-{flag}", "--co", "-q")
    outcome = project.pytest(*flags)
    assert (outcome.code, message in outcome.text) == (4, True), outcome
    assert project.pytest(*flags, "-k", "not test_it").code == 0


def test_a_marker_chooses_among_the_flags_values_and_overrides_a_setting(project):
    project.write("pytest.ini", "[pytest]\ntrtllm_tp = 4\n")
    write(project, checking("llm('m', dtype='half', tp=2)"))
    flags = ("tests", "--trtllm-model=m", "--trtllm-dtype=bf16,fp16", "--co", "-q")
    assert collected(project.pytest(*flags, "-m", "float16 and tp2")) == ["test_it"]


def test_the_factory_does_not_drop_the_checkpoint(project):
    original = checking(name="test_original", llm="llm_factory('m', checkpoint=None)")
    write(project, checking(llm="llm_factory('m')"), original)
    outcome = project.pytest("tests", FAKE, "--trtllm-model=m", "--trtllm-checkpoint=broken")
    assert verdicts(outcome) == {"test_it": "config error", "test_original": "passed"}
    assert "would leave out --trtllm-checkpoint" in outcome.text


def test_a_test_keeps_its_own_url_and_gets_its_own_label(project):
    own = checking("llm('m', backend='fake', url='server/xxxx')", name="test_own")
    write(project, checking("llm('m')"), own)
    outcome = project.pytest(FAKE, "--trtllm-url=server/good")
    assert verdicts(outcome) == {"test_it": "passed", "test_own": "regression"}
    assert len({result["configuration"] for result in outcome.results}) == 2


def test_servers_of_the_factory_have_their_own_labels(project):
    second = CHECK.format("llm_factory(url='second/good')")
    write(project, checking("llm('m', backend='fake', url='first/good')") + f"    {second}")
    first, second = (result["configuration"] for result in project.pytest().results)
    assert first == "auto" != second


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ([{"model": "m", "url": "http://127.0.0.1:1"}], "no collected test uses --trtllm-url"),
        (["m", "other"], "one server, but the config has several models"),
    ],
)
def test_a_url_for_no_row_or_for_several_models_is_refused(project, models, message):
    project.write("accuracy.yaml", {"models": models})
    flags = ("--trtllm-config=accuracy.yaml", "--trtllm-url=http://127.0.0.1:2", "--co")
    outcome = project.pytest(*flags)
    assert (outcome.code, message in outcome.text) == (4, True)


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        (["llm('m')", "tp2"], "tp2 sets nothing, and the test would run as tp1 pp1 ep1 gpus1"),
        (["llm('m', tp=2)", "gpus4"], "gpus4 sets nothing"),
        (["llm('m')", "float16"], "float16 sets nothing"),
        (["pp2"], "pp2 sets nothing"),
        (["llm('m')", "paralel(tp=2)"], "Did you mean parallel?"),
        (["llm('m')", "acuracy"], "Did you mean accuracy?"),
        (["LLM('m')"], "Did you mean llm?"),
        (["trtllm_suit('drift')"], "Did you mean trtllm_suite?"),
        (["llm('m')", "tp(2)"], "the marker tp is unknown"),
        (["llm('m')", "fp16"], "the marker fp16 is unknown"),
        (["trtllm_suite('drift')", "parallel(tp=2)"], "runs the config's rows"),
    ],
)
def test_a_marker_that_would_do_nothing_is_refused(project, marks, message):
    write(project, checking(*marks))
    outcome = project.pytest("--co")
    assert (outcome.code, message in outcome.text) == (4, True), outcome


def test_true_registered_and_foreign_markers_are_left_alone(project):
    project.write("pytest.ini", "[pytest]\nmarkers = parallels: the project's own\n")
    foreign = "@pytest.mark.paralel\n@pytest.mark.tp2\ndef test_foreign(): pass"
    write(project, checking("llm('m', tp=2)", "tp2", "parallels", "nightly"), foreign)
    assert collected(project.pytest("--co", "-q")) == ["test_foreign", "test_it"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trtllm_chekpoint = broken", "Did you mean 'trtllm_checkpoint'?"),
        ("trtlm_checkpoint = broken", "Did you mean 'trtllm_checkpoint'?"),
        ("trt_llm_checkpoint = broken", "Did you mean 'trtllm_checkpoint'?"),
        ("trtllm-models-root = .", "Did you mean 'trtllm_models_root'?"),
        ("trtllm_model = m\ntrtllm_checkpoint =", "trtllm_checkpoint is empty"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(project, setting, message):
    project.write("pytest.ini", f"[pytest]\n{setting}\n")
    outcome = project.pytest("--co")
    assert (outcome.code, message in outcome.text) == (4, True), outcome
    assert "pytest.ini: " in outcome.text


def test_a_setting_can_be_unset_and_a_foreign_one_is_left_alone(project):
    project.write("pytest.ini", "[pytest]\ntrtllm_checkpoint = broken\nllm_timeout = 3\n")
    outcome = project.pytest("--trtllm-model=m", "-o", "trtllm_checkpoint=", "--co", "-q")
    assert collected(outcome) == ["test_drift[m-auto]", "test_unit"]


@pytest.mark.parametrize(
    ("flag", "name", "text"),
    [("prompts", "p.jsonl", '{"prompt": 1'), ("options", "o.yaml", "tensor_parallel_size: two")],
)
def test_an_error_in_a_file_is_not_blamed_on_the_model(project, flag, name, text):
    path = project.write(name, text)
    outcome = project.pytest("--trtllm-model=m", f"--trtllm-{flag}={name}")
    assert outcome.text.startswith(f"ERROR: {path}"), outcome
