import csv
import json

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.formats.prompts import PromptRow, read_prompts
from pytest_trtllm.formats.tables import read_table

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
TWO = [PromptRow("Hello, world", 16), PromptRow("北京; ok", None)]
PLAIN = [PromptRow("Hello, world"), PromptRow("北京; ok")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", 'prompt,max_new_tokens\n"Hello, world",16\n北京; ok,\n'),
        ("p.csv", 'prompt,max_new_tokens\n"Hello, world",16\n北京; ok'),
        ("p.CSV", '\ufeffPROMPT;Max New Tokens\r\nHello, world;16,0\r\n;\r\n"北京; ok";\r\n'),
        ("p.csv", "sep=|\nprompt|max_tokens\nHello, world|16\n北京; ok|\n"),
        ("p.csv", 'prompt, max_tokens\n"Hello, world", 16\n北京; ok , \n'),
        ("p.csv", 'Prompts,\nSaved in May,\nprompt,max_tokens\n"Hello, world",16\n北京; ok,\n'),
        ("p.csv", 'By,me\n\nprompt,max_tokens\n"Hello, world",16\n北京; ok,\n'),
        ("p.csv", ',text,output_tokens,\n0,"Hello, world",16.0,\n1,北京; ok,,\n'),
        ("p.csv", 'prompt,max_tokens\n"Hello, world",16\nprompt,max_tokens\n北京; ok,\n'),
        ("p.csv", '```csv\nprompt,max_tokens\n"Hello, world",16\n北京; ok,\n```\n'),
        ("p.csv", 'prompt;max_tokens;Note, if any\nHello, world;16;\n"北京; ok";;\n'),
        ("p.tsv", "id\tprompt\tmax_tokens\n1\tHello, world\t16\n2\t北京; ok\t\n"),
        ("p.txt", "Prompt\tmax_tokens\r\nHello, world\t16\r\n北京; ok\t\r\n".encode("utf-16")),
        ("p.jsonl", '{"Prompt": "Hello, world", "max_tokens": "16"}\n\n"北京; ok"\n'),
        ("p.json", [{"text": "Hello, world", "max_new_tokens": 16, "id": 7}, "北京; ok"]),
        ("p.json", {"prompts": [{"prompt": "Hello, world", "max_tokens": 16}, "北京; ok"]}),
        ("data.txt", '{"prompt": "Hello, world", "output_tokens": 16}\n{"prompt": "北京; ok"}'),
    ],
    ids=lambda value: value if str(value).startswith("p.") else "",
)
def test_one_table_in_many_forms(write, name, content):
    assert read_prompts(write(name, content)) == TWO


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "Hello, world\n\n  \n北京; ok"),
        ("prompts", "\ufeffHello, world\r\n北京; ok\r\n"),
        ("p.csv", "prompt\nHello, world\n北京; ok\n"),
        ("p.csv", 'Prompts\n"Hello, world"\n北京; ok\n'),
        ("p.csv", 'Our prompts\n\nPrompt\n"Hello, world"\n北京; ok\n'),
        ("p.csv", '"Hello, world"\n北京; ok\n'),
        ("p.tsv", "Hello, world\n北京; ok\n"),
        ("p.json", ["Hello, world", "北京; ok"]),
        ("p.txt", ["Hello, world", "北京; ok"]),
    ],
)
def test_prompts_alone(write, name, content):
    assert read_prompts(write(name, content)) == PLAIN


def test_text_lines_are_kept_as_they_are(write):
    lines = ["[INST] Hi [/INST]", "# a heading", "  def f(): ", '"quoted"', "{x}", "a\u2028b\fc"]
    assert [row.prompt for row in read_prompts(write("p.txt", "\n".join(lines)))] == lines


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        (CHAT, [CHAT]),
        ([CHAT, CHAT[1:]], [CHAT, CHAT[1:]]),
        (f"{json.dumps(CHAT)}\n{json.dumps(CHAT[1:])}", [CHAT, CHAT[1:]]),
        ({"messages": CHAT}, [CHAT]),
        ([5, 0, 7], [[5, 0, 7]]),
        ([[5, 0], [7]], [[5, 0], [7]]),
        ({"task_id": 0, "prompt": "ignored", "input_ids": [0]}, [[0]]),
        ({"task_id": 0, "prompt": "used", "input_ids": None}, ["used"]),
        ({"task_id": 0, "logits": [4, 2]}, [[4, 2]]),
        ({"prompt": "asked", "text": "answered"}, ["asked"]),
    ],
)
def test_messages_and_ids(write, content, prompts):
    assert read_prompts(write("p.jsonl", content)) == [PromptRow(one) for one in prompts]


def test_cells_hold_newlines_lists_and_expectations(write):
    content = (
        "prompt,messages,expected,keywords\n"
        '"a\n\n""b""",,Paris,"Paris, France"\n'
        ',"[{""role"": ""user"", ""content"": ""Hi""}]",42,"[""1,000""]"\n'
    )
    assert read_prompts(write("p.csv", content)) == [
        PromptRow('a\n\n"b"', None, "Paris", ("Paris", "France")),
        PromptRow(CHAT[1:], None, "42", ("1,000",)),
    ]
    row = {"prompt": "6 x 7 is", "expected": 42, "keywords": "forty, two"}
    assert read_prompts(write("p.json", row)) == [PromptRow("6 x 7 is", None, "42", ["forty, two"])]


def test_a_long_cell_is_read_and_the_csv_limit_is_left_alone(write):
    limit = csv.field_size_limit()
    rows = read_prompts(write("p.csv", f'prompt,id\n"{"word " * limit}",1\n'))
    assert (len(rows[0].prompt), csv.field_size_limit()) == (5 * limit, limit)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", " \n\n", "has no prompts"),
        ("p.csv", "", "has no prompts"),
        ("p.csv", "prompt,expected\n", "has no prompts"),
        ("p.json", "[]", "has no prompts"),
        ("p.yaml", "- a\n- b", "is YAML"),
        ("p.csv", "One\nHello, world\n", "line 2: ',' makes 2 columns.*add a header"),
        ("p.csv", "a b;1\nc d;2\n", "line 1: ';' makes 2 columns"),
        ("p.csv", "Frage\nWie geht es?\n", "line 1: 'Frage' may be a header or a prompt"),
        ("p.csv", "Say hi\ntext\nSay more\n", "line 2: .* may be a header under a title"),
        ("p.csv", "id,kind,body\n1,text,Hi\n2,code,Ho\n", "line 2: .* may be a header under"),
        ("p.csv", "prompt,id\nHi,1\nHello, world,2\n", "line 3: more cells .* in quotes"),
        ("p.csv", 'prompt,id\n"a\nb",1\n"Hi,2\nHo,3\n', "line 4 is not valid CSV .unexpected end"),
        ("p.csv", 'prompt\n"Hi" she said\n', "line 2 is not valid CSV .*expected after"),
        ("p.csv", "prompt,Prompt\na,b\n", "line 1: two columns are named 'prompt'"),
        ("p.csv", "prompt,id\n,1\n", "line 2: no prompt"),
        ("p.csv", "prompt,max_tokens\nHi,1.200\n", "line 2: max_new_tokens is '1.200'"),
        ("p.csv", "prompt,max_tokens\nHi,1\nHo,2\nTotal,3\n", "line 4 looks like a row of sums"),
        ("p.csv", "prompt,id\nHi,1\nHo,2\nHel", "line 4 stops short"),
        ("p.csv", "input_ids\n1 2 3\n", "line 2: .* write it as a JSON list"),
        ("p.jsonl", '"a"\n{"prompt": "b", "max_tokens": 0}', "line 2: max_new_tokens is 0"),
        ("p.jsonl", '"a"\n{"prompt": "b', "line 2 is not valid JSON .Unterminated"),
        ("p.jsonl", '"a"\n{"prompt": "b",\n"c"\n"d"', "line 2 is not valid JSON"),
        ("p.jsonl", '"a" "b"', "line 1: .*more follows"),
        ("p.jsonl", '"a"\n7', "line 2: the prompt 7 is not usable"),
        ("p.jsonl", '"a\\ud83d"', "half of a character"),
        ("p.txt", '{"prompt": "a"}\nplain text', "line 2 is not valid JSON"),
        ("p.json", '[\n"a",\n{"body": "b"}\n]', "line 3: no prompt .* give it under prompt"),
        ("p.json", {"prompt": "a", "messages": CHAT}, "prompt and messages .* keep one"),
        ("p.json", {"question": "Translate", "input": "Hi"}, "question and input"),
        ("p.json", {"prompt": "a", "system": "Be brief."}, "'system' is not sent"),
        ("p.json", {"prompt": "a", "PROMPT": "b"}, "appears twice"),
        ("p.json", {"input_ids": "1 2"}, "give a list"),
        ("p.json", {"input_ids": [1, -1]}, "not usable"),
        ("p.json", {"messages": [{"role": "user"}]}, "not usable"),
        ("p.json", {"prompt": "a", "keywords": [1]}, "an item of keywords is 1"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(write, name, content, message):
    path = write(name, content)
    with pytest.raises(ConfigError, match=message) as caught:
        read_prompts(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("t.csv", 'Article,Gold Text\n"a, b\nc",d\n\ne,f\n', [2, 5]),
        ("t.csv", 'Export;\n\nARTICLE;gold-text\n"a, b\nc";d\ne;f\n', [4, 6]),
        ("t.csv", 'Export, May\narticle\tgold_text\n"a, b\nc"\td\ne\tf\n', [3, 5]),
        ("t", '{"article":"a, b\\nc","gold_text":"d"}\n{"article":"e","gold_text":"f"}', [1, 2]),
    ],
)
def test_tables_have_rows_and_lines(write, name, content, lines):
    rows = [{"article": "a, b\nc", "gold_text": "d"}, {"article": "e", "gold_text": "f"}]
    assert read_table(write(name, content), ["article"]) == list(zip(lines, rows, strict=True))


def test_separators_inside_the_cells_do_not_outvote_the_header(write):
    table = read_table(write("t.csv", 'body,id\n"a;b\nc;d\ne;f",1\n"g;h",2\n'), ["body"])
    assert table == [(2, {"body": "a;b\nc;d\ne;f", "id": "1"}), (5, {"body": "g;h", "id": "2"})]


def test_a_one_column_table_keeps_its_commas(write):
    table = read_table(write("t.csv", "body\na, b\nc, d\ne, f\n"), ["body"])
    assert [row for _, row in table] == [{"body": "a, b"}, {"body": "c, d"}, {"body": "e, f"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no rows"),
        ("t.csv", "article,id\n", "no rows"),
        ("t.csv", "a,b\n1,2\n", r"no header; name its columns \(article\)"),
        ("t.jsonl", '{"article": "a"}\n"b"', "line 2: 'b' is no row"),
    ],
)
def test_bad_tables(write, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read_table(write(name, content), ["article"])
