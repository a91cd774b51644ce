"""summary.md as a Markdown parser reads it, and the terminal's table as a CI runner does."""

import re
from dataclasses import replace

from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from pytest_trtllm.core.verdict import Result
from pytest_trtllm.report import terminal
from pytest_trtllm.report.summary import summary

from .samples import MARKUP, drifted, marked_up, result_of, run_of

PIECES = st.sampled_from([*"`\\|\n\r*_<>[]()@#:$!{}& a", "\u2028", "##[", "::", "    "])


def parsed(text):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    return [token for block in blocks for token in block.children or [block]]


def outside_code(text):
    name = f"x{text}"
    data = {"rerun": name, "shown": [f"_{name}", f"_{name}"]}
    names = ("case", "model", "configuration", "task", "backend", "device", "summary", "status")
    run = run_of(
        Result(**dict.fromkeys(names, f"X{name}"), details=[name], data=data),
        notes=[name],
        started=name,
    )
    return [(t.type, not t.type.startswith("code_") and t.content) for t in parsed(summary(run))]


@given(st.lists(PIECES).map("".join))
@example(MARKUP)
@example("\\")
def test_text_never_leaves_its_code_span(text):
    assert outside_code(text) == outside_code("")


def test_code_is_shown_as_it_was_written():
    command = "pytest -m 'a|b' `pwd` $HOME/org/model@main <in ``"
    result = Result(status="regression", model=command, summary="x", data={"rerun": command})
    shown = {(token.type, token.content) for token in parsed(summary(run_of(result)))}
    assert ("code_inline", command) in shown
    assert ("code_block", f"x\nTo run it again: {command}\n") in shown


def test_nothing_in_the_source_reaches_a_bot_or_a_runner():
    text = summary(marked_up())
    assert "document.title" in text
    assert not re.search(r"@\w|\$\{\{|##\[|^\s*::|[\x00-\x09\x0b-\x1f\u202e]", text, re.M)


def test_nothing_in_the_table_steers_a_terminal_or_a_runner():
    run = marked_up()
    run.notes.append("::error::x")
    run.results.append(
        Result(status="passed", data={"shown": ["\x1b[2J\n::error::x", "##[error]"]})
    )
    text = "\n".join(line for line, _ in terminal.lines(run))
    assert "document.title" in text
    assert not re.search(r"##\[|^\s*::|[\x00-\x09\x0b-\x1f\u202e]", text, re.M)


def test_a_huge_run_fits_a_comment_and_keeps_its_failures_first():
    good, long = result_of(drifted(1)), "語" * 5000
    results = [replace(good, model=f"{n}{long}", device=f"{n}{long}") for n in range(1000)]
    results += [Result(status=f"{n}{long}", case=long, summary=long) for n in range(300)]
    results.append(result_of(drifted(3), "the-one"))
    text = summary(run_of(*results, notes=[long] * 300))
    assert len(text.encode()) < 65_536
    assert re.search(r"\n\|---.*\n\| ❌ REGRESSION \| `the-one` ", text)
    rows = len(re.findall(r"^\| [❌✅]", text, re.M))
    assert f"\nand {len(results) - rows:,} more in the report's page\n" in text


def test_the_heading_tells_an_incomplete_or_empty_run():
    good = result_of(drifted(1))
    assert summary(run_of(good)).startswith("## ✅ Accuracy: PASSED\n")
    assert "`transformers on cpu`" in summary(run_of(good))
    assert summary(run_of(good, complete=False)).startswith("## ❌ Accuracy: INCOMPLETE\n")
    assert summary(run_of()).startswith("## ❌ Accuracy: NOTHING COMPARED\n")
