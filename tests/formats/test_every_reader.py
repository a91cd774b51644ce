"""Every reader, on files as people save them and as accidents leave them."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.core.errors import ConfigError

from . import readers
from .readers import BINARIES, TEXTS
from .test_properties import noise

SAVINGS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no last newline": str.rstrip,
}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"
EVERY = TEXTS | BINARIES


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", TEXTS)
def test_the_way_of_saving_changes_nothing(write, name, saving):
    read, text = TEXTS[name]
    assert read(write(name, SAVINGS[saving](text))) == read(write(name, text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("accuracy.yaml", "Backend: OpenAI\nMODELS:\n- {Model: é/m, Tensor-Parallel-Size: 2}"),
        ("options.yaml", "dtype: FP16\nkv_cache_config: {max_tokens: 64}"),
        ("options.yaml", "# Ours\n---\ndtype: half\nkv_cache_config: {max_tokens: 64}"),
        ("articles.csv", "News\n\nArticle;HIGHLIGHTS\nOne, two.;é\nThree.;北\n"),
        ("articles.jsonl", '[{"Article": "One.", "Highlights": "é"}]'),
        ("anatomy_test.csv", "Question;A;B;C;D;Answer\nWhich?;a;b;c;é;a\nWhy?;e;f;g;h;D\n"),
    ],
)
def test_other_spellings_separators_and_titles_change_nothing(write, name, text):
    read, plain = TEXTS[name]
    assert read(write(name, text)) == read(write(name, plain))


@pytest.mark.parametrize(
    ("read", "name", "text", "message"),
    [
        (readers.config, "a.yaml", "models: [{model: m, dtpye: bf16}]", "Did you mean 'dtype'"),
        (readers.config, "a.yaml", "models: [{model: m, tp: 1, TP: 2}]", "given twice"),
        (readers.config, "a.yaml", "version: 2\nmatrix: []", "upgrade pytest-trtllm"),
        (readers.config, "a.yaml", "Our models\n\nmodels: [m]", "not valid YAML.*line 3"),
        (readers.config, "a.yaml", "models:\n\xa0 - m", "no-break space"),
        (readers.articles, "a.jsonl", '{"article": "a", "highlight": "b"}', "rename 'highlight'"),
        (readers.read_prompts, "a.jsonl", '{"prompt": "a", "max_new_token": 1}', "Did you mean"),
        (readers.read_prompts, "a.jsonl", "{'prompt': 'a'}", "in double quotes"),
        (readers.read_prompts, "a.csv", b"PK\x03\x04\x14\0", "not plain text"),
        (readers.read_prompts, "a.csv", 'prompt\n"a" b', "double each quote"),
    ],
)
def test_a_slip_is_named(write, read, name, text, message):
    with pytest.raises(ConfigError, match=message):
        read(write(name, text))


@pytest.mark.parametrize("name", EVERY)
def test_a_pointer_is_named(write, name):
    with pytest.raises(ConfigError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        EVERY[name][0](write(name, POINTER))


@pytest.mark.parametrize("name", TEXTS)
def test_conflict_marks_are_named(write, name):
    read, text = TEXTS[name]
    with pytest.raises(ConfigError, match=f"{name} has merge-conflict marks"):
        read(write(name, f"<<<<<<< ours\n{text}=======\n{text}>>>>>>> theirs\n"))


@pytest.mark.parametrize("name", [name for name in EVERY if "json" in name or name in BINARIES])
def test_a_cut_off_download_is_named(write, name):
    read, whole = EVERY[name]
    with pytest.raises(ConfigError, match="cut off"):
        read(write(name, whole[: {"plain.nemo": 520, "packed.nemo": 60}.get(name, -8)]))


edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), noise), min_size=1, max_size=3)


@pytest.mark.parametrize("name", EVERY)
@given(edits)
def test_any_damage_is_read_or_refused(write, name, changes):
    read, data = EVERY[name]
    data = data if isinstance(data, bytes) else data.encode()
    for place, lost, new in changes:
        at = int(place * len(data))
        data = data[:at] + (new if isinstance(new, bytes) else new.encode()) + data[at + lost :]
    with suppress(ConfigError):
        read(write(name, data))
