import gzip
import os
import threading

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pytest_trtllm.core import input_limits
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.formats.text import (
    json_records,
    read_json_config,
    read_json_lines,
    read_json_object,
    read_text,
    read_yaml,
    read_yaml_frozen,
)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_endings(write, encoding, ending):
    path = write("a.txt", f"\ufeffé 北{ending}b{ending}".encode(encoding))
    assert read_text(path) == "é 北\nb\n"


@given(
    st.text("a \n\x1b\x7f\x85éÃ¤\u0301я北ｱ\u200d\ufffd\ufffe👩"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@example("", "utf-8-sig")
@example("\x1b[31m\x01\x02Ã©¤¤¤" * 999, "utf-8")
@example("+/v8 <meta charset=utf-16> é", "utf-8")
def test_any_text_is_read_however_odd_it_looks(write, text, encoding):
    assert read_text(write("a.txt", text.encode(encoding))) == text


def test_a_checkpoints_config_is_parsed_again_only_when_it_has_changed(write):
    path = write("config.json", {"a": 1})
    assert read_json_config(path) is read_json_config(path)
    assert read_json_config(write("config.json", {"a": 2}, path.parent)) == {"a": 2}


def test_joined_files_have_a_mark_at_each_seam(write):
    path = write("a.jsonl", '\ufeff{"a": 1}\n\ufeff{"a": 2}\n')
    assert read_json_lines(path) == [(1, {"a": 1}), (2, {"a": 2})]


@pytest.mark.parametrize("read", [read_text, read_json_object, read_json_lines, read_yaml])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\ncafé".encode("cp1252"), "save it as UTF-8"),
        ("abc".encode("utf-16-le"), "save it as UTF-8"),
        ("caf\xe9".encode("cp1252"), "save it as UTF-8"),
        (gzip.compress(b"a: 1", mtime=0), "unpack it"),
    ],
)
def test_what_is_not_the_text_is_named(write, read, content, message):
    path = write("file", content)
    with pytest.raises(ConfigError, match=message) as caught:
        read(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("name", ["missing.txt", ".", "nul\0"])
def test_unreadable_paths(tmp_path, name):
    with pytest.raises(ConfigError, match="cannot read"):
        read_yaml_frozen(tmp_path / name)


def test_size_limit_holds_for_files_and_pipes(tmp_path, write, monkeypatch):
    monkeypatch.setattr(input_limits, "TEXT_BYTES", 10)
    assert read_text(write("a", "x" * 10)) == "x" * 10
    with pytest.raises(ConfigError, match="larger than"):
        read_text(write("a", "x" * 11))
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    writer = threading.Thread(target=pipe.write_text, args=("x" * 11,))
    writer.start()
    with pytest.raises(ConfigError, match="larger than"):
        read_text(pipe)
    writer.join()


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_json_object, '{"a": 1,\n "b": [1, 2', "not valid JSON .*line 2 column 12"),
        (read_json_object, '{"a": "unfinis', "Unterminated string.* cut off"),
        (read_json_object, "", "not valid JSON"),
        (read_json_object, '{"a": {"b": 1, "b": 2}}', "'b' appears twice"),
        (read_json_object, "[" * 100_000, "nested over 64 levels"),
        (read_json_object, "[1]", "should contain a JSON object"),
        (
            read_json_lines,
            '{"a": 1}\n\n{"a": \n{"a": 3}',
            "line 3 is not valid JSON .*line 4",
        ),
        (read_json_lines, '{"a": 1}\n{"a": 1, "a": 2}', "line 2: the key 'a' appears twice"),
        (read_yaml, "a:\n  b: 1\n  b: 2\n", "line 3: the key 'b' appears twice"),
        (read_yaml, "a: [1, 2\nb: 3", "not valid YAML.*line"),
        (read_yaml, "a:\n\tb: 1", "not valid YAML.*line 2"),
        (read_yaml, "a: *nowhere", r"alias \*nowhere is undefined"),
        (read_yaml, "a: &a [*a]", r"alias \*a is undefined"),
        (read_yaml, "[" * 100 + "]" * 100, "64 levels"),
        (read_yaml, "a: 2024-13-45", "not valid YAML"),
        (read_yaml, "a: !!bool maybe", "not valid YAML"),
        (read_yaml, "a: !!timestamp soon", "not valid YAML"),
        (read_yaml, "a: !!python/name:os.getcwd", "not valid YAML"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:24]),
)
def test_broken_structure_is_named(write, read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(write("file", content))


def test_a_merged_key_may_be_given_again(write):
    merged = read_yaml(write("a.yaml", "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}"))
    assert merged["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("content", "records"),
    [
        ('"a"\n\n"b"\n', [(1, "a"), (3, "b")]),
        ('\n[\n "a",\n {"b":\n  "]"},\n [1]\n]\n', [(3, "a"), (4, {"b": "]"}), (6, [1])]),
        ('{\n "a": 1\n}\n{\n "a": 2\n}', [(1, {"a": 1}), (4, {"a": 2})]),
        ("[1]\n[2]", [(1, [1]), (2, [2])]),
        ("[]", []),
    ],
)
def test_json_records_know_their_lines(content, records):
    assert json_records(content, "file") == records


def test_a_changed_file_is_parsed_again(write):
    path = write("a.yaml", "a: 1")
    first = read_yaml_frozen(path)
    assert read_yaml_frozen(path) is first
    path.write_text("a: 2")
    os.utime(path, ns=(1, 1))
    assert read_yaml_frozen(path) == {"a": 2}
