"""Images and audio in a request: their sources, their limits, and their way to a worker."""

import io
import struct
import zlib

import pytest
from PIL import Image

from pytest_trtllm import Request
from pytest_trtllm.core import input_limits
from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.core.images import check_image
from pytest_trtllm.core.llm import features_used
from pytest_trtllm.core.media import Media
from pytest_trtllm.tasks.drift.oracle_paths import identity_of
from pytest_trtllm.worker import messages


def png(colour):
    buffer = io.BytesIO()
    Image.new("RGB", (40, 30), colour).save(buffer, "PNG")
    return buffer.getvalue()


RED, BLUE = Media("image", png("red")), Media("image", png("blue"))
WAVE = b"RIFF\0\0\0\0WAVEfmt "
ASK = {"type": "text", "text": "Why?"}


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_every_way_to_give_an_image_makes_the_same_request(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(RED.data)
    sources = [path, str(path), path.as_uri(), RED.data, RED.data_url, RED]
    requests = [Request("Why?", images=source) for source in sources]
    encoded = RED.data_url.partition(",")[2]
    parts = [
        {"type": "image_url", "image_url": {"url": RED.data_url}},
        {"type": "input_image", "image_url": RED.data_url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
        {"type": "image", "path": str(path)},
    ]
    requests += [Request(chat(part, ASK)) for part in parts]
    requests.append(Request(chat({"type": "image"}, ASK), images=[RED]))
    assert len(set(requests)) == 1
    assert thaw(requests[0].prompt) == chat({"type": "image"}, ASK)
    assert requests[0].images == (RED,)


def test_files_reach_a_worker_and_need_a_feature():
    request = Request("Why?", images=[RED, BLUE], prefix=[3])
    assert messages.decoded(messages.encoded(request)) == request
    assert features_used(request) == {"images", "prefix", "media_prefix"}
    assert features_used(Request("<|start|>", audio=WAVE)) == {"audio"}


def test_a_reference_depends_on_the_images_and_their_order():
    orders = [[RED, BLUE], [BLUE, RED], [RED, RED]]
    identities = [str(identity_of([Request("Why?", images=images)])) for images in orders]
    assert len(set(identities)) == 3
    assert RED.digest in identities[0]


@pytest.mark.parametrize(
    ("prompt", "images", "message"),
    [
        ("Why?", "https://example.invalid/private.png", "never fetched"),
        ("Why?", "data:image/png;base64,private!", "not valid base64"),
        ("Why?", WAVE, "not in one of the image formats"),
        ("Why?", 3, "given as int"),
        ("Why?", [RED] * (input_limits.MEDIA_FILES + 1), "over 64 image files"),
        ([1, 2], RED, "not token ids"),
        (chat({"type": "image"}, ASK), [RED, BLUE], "1 parts of the type 'image' for 2 files"),
        (chat({"type": "image"}, ASK), [], "1 parts of the type 'image' for 0 files"),
        (chat({"type": "image", "url": RED.data_url}), [BLUE], "keep them in one"),
    ],
)
def test_an_unusable_image_is_refused_without_quoting_it(prompt, images, message):
    with pytest.raises(ConfigError, match=message) as caught:
        Request(prompt, images=images)
    assert "private" not in str(caught.value)


@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    header = b"IHDR" + struct.pack("!II", side, side) + RED.data[24:29]
    data = RED.data[:12] + header + struct.pack("!I", zlib.crc32(header)) + RED.data[33:]
    with pytest.raises(ConfigError, match=r"huge\.png has over 64,000,000 pixels"):
        check_image(Media("image", data, "huge.png"))


@pytest.mark.parametrize("length", [10, 60])
def test_a_damaged_image_is_refused_by_name(length):
    with pytest.raises(ConfigError, match=r"cut\.png is a damaged image"):
        check_image(Media("image", RED.data[:length], "cut.png"))
