"""Images in prompt files, datasets and request logs."""

import base64
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pytest_trtllm import Request
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.formats.prompts import read_prompts
from pytest_trtllm.tasks import suites
from tests.core.test_media import BLUE, RED
from tests.support.models import ROOT

ASK = {"type": "text", "text": "Why?"}
URL_PART = {"type": "image_url", "image_url": {"url": RED.data_url, "detail": "low"}}
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(RED.data).decode()}
RESPONSES_PARTS = [
    {"type": "input_image", "image_url": RED.data_url},
    {"type": "input_text", "text": "Why?"},
]
EXPECTED = Request("Why?", images=RED)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture
def prompts(tmp_path):
    """Return a function that writes rows into a file that has two images beside it."""
    (tmp_path / "red.png").write_bytes(RED.data)
    (tmp_path / "blue.png").write_bytes(BLUE.data)

    def written(*rows):
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        return path

    return written


def requests_in(path):
    return [Request(row.prompt) for row in read_prompts(path)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "image": "red.png"},
        {"question": "Why?", "images": [RED.data_url]},
        {"messages": user({"type": "image"}, ASK), "images": ["red.png"]},
        {"messages": user({"type": "image", "url": "red.png"}, ASK)},
        {"time": 1, "image": "gateway:1.2", "request": {"messages": user(URL_PART, ASK)}},
        {"url": "/v1/responses", "body": {"input": user(*RESPONSES_PARTS)}},
        {
            "url": "/v1/messages",
            "body": {"messages": user({"type": "image", "source": SOURCE}, ASK)},
        },
        {"image": "red.png", "conversations": [{"from": "human", "value": "<image>\nWhy?"}]},
    ],
    ids=["path", "data", "placeholder", "part", "chat log", "responses", "messages", "llava"],
)
def test_every_form_of_row_gives_the_same_request(prompts, row):
    assert requests_in(prompts(row)) == [EXPECTED]


def test_the_manuals_rows_can_be_read(tmp_path):
    (tmp_path / "scans").mkdir()
    for name in ("receipt.jpg", "logo.png"):
        (tmp_path / "scans" / name).write_bytes(RED.data)
    page = (ROOT / "docs/images.md").read_text(encoding="utf-8")
    (tmp_path / "rows.jsonl").write_text(page.partition("```json")[2].partition("```")[0])
    assert [len(request.images) for request in requests_in(tmp_path / "rows.jsonl")] == [1, 2, 1]


def test_tables_have_images_too(prompts, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,image\nWhy?,red.png\nWhy not?,\n")
    assert requests_in(tmp_path / "rows.csv") == [EXPECTED, Request("Why not?")]
    row = {"question": "Why?", "image": {"bytes": RED.data, "path": "elsewhere.png"}}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    assert requests_in(tmp_path / "rows.parquet") == [EXPECTED]


def test_marks_in_the_text_place_the_images(prompts):
    path = prompts({"prompt": "<image> or <image>", "images": ["blue.png", "red.png"]})
    parts = {"type": "image"}, {"type": "text", "text": " or "}, {"type": "image"}
    assert requests_in(path) == [Request(user(*parts), images=[BLUE, RED])]


def test_a_sample_of_a_log_has_its_rare_images(prompts):
    rows = [{"model": "m", "messages": user({**ASK, "text": "Why?" * n})} for n in range(1, 400)]
    rows[200]["messages"] = user({"type": "image", "url": "red.png"}, {**ASK, "text": "So?" * 200})
    assert [request.images for request in requests_in(prompts(*rows))].count((RED,)) == 1


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("https://example.invalid/red.png", "never fetched"),
        ("missing.png", "missing.png"),
        ("cut.png", "cut.png is a damaged image"),
        ("rows.jsonl", "not in one of the image formats"),
    ],
)
def test_an_unusable_image_is_named_with_its_line(prompts, tmp_path, image, message):
    (tmp_path / "cut.png").write_bytes(RED.data[:60])
    with pytest.raises(ConfigError, match=f"rows.jsonl, line 2: .*{message}"):
        read_prompts(prompts({"prompt": "Why?"}, {"prompt": "Why?", "image": image}))


@pytest.mark.parametrize("suite", ["parity", "lora", "chat"])
def test_a_suite_that_would_lose_the_images_refuses_them(prompts, tmp_path, suite):
    path = prompts({"prompt": "Why?", "image": "red.png"})
    with pytest.raises(ConfigError, match=r"give .*rows .*to drift"):
        suites.tasks(suite, {"prompts": path.name}, tmp_path)
