import codecs
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import date

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.core.deployment import Gpu
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.formats.lists import ListLine, read_list
from pytest_trtllm.plugin import lists
from tests.support import gpus
from tests.support.planning import SERIAL_AND_XDIST, collected, marked, verdicts, write_tests


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    path = tmp_path_factory.mktemp("lists") / "list.txt"

    def parsed(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return [replace(line, place="") for line in read_list(path)]

    return parsed


def line(target, **fields):
    return ListLine(place="", target=target, **fields)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.py::t[x/y-nb:1]  # why", line("a.py::t[x/y-nb:1]")),
        ("a.py::t[x SKIP #1]", line("a.py::t[x SKIP #1]")),
        ("./unit/", line("unit")),
        ("a.py TIMEOUT (90)", line("a.py", marker="TIMEOUT", minutes=90)),
        ("a.py::t[1]\txfail(see #3 [x])", line("a.py::t[1]", marker="XFAIL", reason="see #3 [x]")),
        ("a UNSTABLE (a (b) SKIP)", line("a", marker="UNSTABLE", reason="a (b) SKIP")),
        ("a SKIP (until fixed)", line("a", marker="SKIP", reason="until fixed")),
        (
            "full:sm90/a.py -k 'x or y' -m gpu2",
            line("a.py", platform="sm90", keywords="x or y", marks="gpu2"),
        ),
        (
            "a SKIP (b, expires 2031-02-03)",
            line("a", marker="SKIP", reason="b, expires 2031-02-03", expires=date(2031, 2, 3)),
        ),
    ],
)
def test_a_line(parse, text, expected):
    assert parse(text) == [expected]
    assert parse(codecs.BOM_UTF8 + f"# tests\r\n\r\n  {text} \r\n".encode()) == [expected]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.py SKIP", "has no reason"),
        ("a.py SKIP ()", "has no reason"),
        ("a.py SKIP because", "cannot read"),
        ("a.py SKPI (why)", "cannot read"),
        ("a.py SKIP (why) TIMEOUT (3)", "cannot read"),
        ("a.py -k x -k y", "twice"),
        ('a.py -k ""', "empty"),
        ("a.py TIMEOUT (1.5)", "whole minutes"),
        ("a.py TIMEOUT (0)", "whole minutes"),
        ("a.py SKIP (expires 01/02/2031)", "not a date"),
        ("a.py SKIP (until 2031-02-30)", "not a date"),
        ("% for name in names:", "template code"),
        ("a.py::t[${open('ran', 'w')}]", "template code"),
    ],
)
def test_a_bad_line_is_named(parse, text, cause):
    with pytest.raises(ConfigError, match=f"list.txt, line 2: .*{cause}"):
        parse(f"fine.py\n{text}\n")


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_list_may_have_as_many_lines_as_the_limit(parse, ending):
    full = "#\n" * 99_999 + "a.py"
    assert parse(full + ending) == [line("a.py")]
    with pytest.raises(ConfigError, match="100,000 lines"):
        parse(f"#\n{full}{ending}")


@given(st.lists(st.sampled_from([*" \t[]()#\"'/:aé", " SKIP", " TIMEOUT", " -k ", "full:", "1"])))
def test_any_line_is_read_or_refused(parse, pieces):
    with suppress(ConfigError):
        assert all(bool(f.reason) == (f.marker == "SKIP") for f in parse("".join(pieces)))


def test_tensorrt_llms_own_lists(shared, parse):
    folder = shared / "formats" / "test-lists"
    found = {str(p.relative_to(folder)): parse(p.read_bytes()) for p in folder.rglob("*.txt")}
    assert {name: Counter(one.marker for one in lines) for name, lines in found.items()} == {
        "waives.txt": {"SKIP": 249},
        "qa/llm_function_multinode.txt": {None: 13},
        "triton-backend-2024/waives.txt": {"SKIP": 1, None: 15},
    }
    for name, lines in found.items():
        rebuilt = [
            (f"full:{one.platform}/" if one.platform else "")
            + one.target
            + (f' -m "{one.marks}"' if one.marks else "")
            + (f" SKIP ({one.reason})" if one.marker else "")
            for one in lines
        ]
        assert rebuilt == (folder / name).read_text().splitlines()
    waives = found["waives.txt"]
    assert Counter(one.platform for one in waives)["GB300"] == 12
    folder_waiver = line("unittest/bindings", platform="sm100", marker="SKIP")
    assert replace(folder_waiver, reason="Disable for Blackwell") in waives
    assert [one.marks for one in waives if one.marks] == ["gpu2"]

    def entries(name):
        blocks = yaml.safe_load((folder / "test-db" / f"{name}.yml").read_text())[name]
        return parse("\n".join(test for block in blocks for test in block["tests"]))

    assert Counter(one.minutes for one in entries("l0_gb200_multi_nodes")) == {180: 11, 90: 3}
    assert entries("l0_gb203")[4].keywords == "xqa_generic"


@pytest.mark.parametrize(
    ("platform", "gpu", "applies"),
    [
        ("H100", "NVIDIA H100 80GB HBM3", True),
        ("A100", "NVIDIA A100-SXM4-80GB", True),
        ("RTXPro6000D", "NVIDIA RTX PRO 6000D", True),
        ("sm90", "NVIDIA H200", True),
        ("sm100", "NVIDIA H200", False),
        ("H20", "NVIDIA H200", False),
        ("B200", "NVIDIA GB200", False),
    ],
)
def test_platforms(platform, gpu, applies):
    names = lists.platforms_of([Gpu(id="0", name=gpu, memory=80, sm=90)])
    assert lists.matches_platform(platform, names) == applies


@pytest.fixture
def own(project):
    write_tests(
        project,
        marked("test_good", "'a'"),
        marked("test_good_too", "'a', tp=2"),
        marked("test_bad", "'b'", "regression"),
        marked("test_sizes", "'c'", marks=["parametrize('', [(), ()], ids=['x', 'y'])"]),
        file="unit/test_own.py",
    )
    return project


def listed(project, text, *arguments, **environment):
    project.write("list.txt", text)
    flags = ("--trtllm-test-list=list.txt", "--collect-only", "-q")
    return project.pytest(*flags, *arguments, **environment)


def waived(project, text, *arguments):
    project.write("waives.txt", text)
    return project.pytest("--trtllm-waives=waives.txt", *arguments)


def test_a_list_selects_whole_names_only(own):
    text = "unit/test_own.py::test_good\nunit/test_own.py::test_sizes[y]"
    assert collected(listed(own, text)) == ["test_good", "test_sizes[y]"]


def test_a_list_takes_folders_files_and_expressions(own):
    text = 'unit -m "parallel(tp=2) and not tp1"\nunit/test_own.py -k "sizes and x"\nb-auto'
    assert collected(listed(own, text)) == ["test_bad", "test_good_too", "test_sizes[x]"]


def test_a_line_that_m_left_out_is_no_typo(own):
    text = "unit/test_own.py::test_sizes\nunit/test_own.py::test_good_too"
    assert collected(listed(own, text, "-m", "tp2")) == ["test_good_too"]


def test_bundled_suites_have_one_name_wherever_they_lie(project):
    project.write("list.txt", "suites/test_drift.py::test_drift[m-float16]\ntest_similarity")
    flags = (
        "--trtllm-model=m",
        "--trtllm-dtype=float16,float32",
        "--trtllm-suites=drift,similarity",
    )
    assert collected(
        project.pytest("--trtllm-bundled", *flags, "--trtllm-test-list=list.txt", "--co", "-q")
    ) == [
        "test_drift[m-float16]",
        "test_similarity[m-float16]",
        "test_similarity[m-float32]",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("unit/test_own.py::test_god\nb-auto", "Did you mean unit/test_own.py::test_good?"),
        ("unit -k nothing", "line 1: its -k or -m matches no test"),
        ("unit -k 'a or'", "is not an expression"),
        ("# unit", "names no test"),
    ],
)
def test_a_typo_in_a_list_stops_the_run(own, text, message):
    outcome = listed(own, text)
    assert outcome.code == 4
    assert message in outcome.text


def test_platform_lines_follow_the_gpu_or_the_flag(own, monkeypatch):
    gpus.install(monkeypatch, [{"name": "NVIDIA H200", "mib": 9, "sm": 90}])
    text = "full:H200/b-auto\nfull:H20/a-auto\nfull:DGX_H100/a-auto-tp2\nfull:L40S/absent.py"
    seen = listed(own, text, CUDA_VISIBLE_DEVICES="0")
    assert collected(seen) == ["test_bad"]
    assert collected(listed(own, text, "--trtllm-platform=DGX_H100-4")) == ["test_good_too"]


@pytest.mark.parametrize("workers", SERIAL_AND_XDIST)
def test_waivers_show_with_their_reasons(own, workers):
    text = """
        unit/test_own.py::test_bad XFAIL (bug 1, expires 2999-01-01)
        unit/test_own.py::test_sizes[x] SKIP (bug 2)
        unit/test_own.py::test_sizes[y] UNSTABLE (bug 3)
        unit/test_own.py::test_good
        unit/test_gone.py SKIP (bug 4)
    """
    outcome = waived(own, text, *workers)
    assert outcome.code == 0, outcome
    assert verdicts(outcome) == {
        "test_bad": "waived",
        "test_sizes[x]": "waived",
        **dict.fromkeys(("test_sizes[y]", "test_good", "test_good_too"), "passed"),
    }
    assert "test_bad: bug 1, expires 2999-01-01 (the engine drifted)" in outcome.text
    assert "test_sizes[x]: bug 2 (not run)" in outcome.text
    assert "line 5: unit/test_own.py::test_good is not waived" in outcome.text
    assert "line 6: unit/test_gone.py matches no collected test" in outcome.text


def test_an_expired_waiver_waives_no_more(own):
    outcome = waived(own, "b-auto SKIP (bug 1, expires 2020-01-01)")
    assert (outcome.code, verdicts(outcome)["test_bad"]) == (1, "regression")
    assert "expired on 2020-01-01" in outcome.text


def test_waiving_everything_fails(own):
    outcome = waived(own, "unit SKIP (all of it)")
    assert (outcome.code, set(outcome.statuses)) == (1, {"waived"})
    assert "no accuracy check counted" in outcome.text


def test_a_timeout_stops_one_test(project):
    slow = """
import signal, time
@pytest.mark.llm("a")
def test_slow(llm_reference):
    assert 119 * 60 < signal.getitimer(signal.ITIMER_REAL)[0] <= 120 * 60
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    time.sleep(60)
"""
    write_tests(project, slow, marked("test_next", "'a'"))
    outcome = waived(project, "test_own.py::test_slow TIMEOUT (120)")
    assert verdicts(outcome) == {"test_slow": "engine error", "test_next": "passed"}
    assert "TIMEOUT of 120 min" in outcome.text
