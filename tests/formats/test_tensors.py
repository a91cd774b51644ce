import json

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.formats.tensors import read_header
from pytest_trtllm.store.checkpoint_files import missing_shards


@pytest.mark.parametrize(("dtype", "size"), [("BF16", 4), ("F8_E4M3", 2), ("U8", 2)])
def test_a_header_is_read_whether_or_not_numpy_has_its_type(write, dtype, size):
    header = json.dumps({"w": {"dtype": dtype, "shape": [2], "data_offsets": [0, size]}}).encode()
    path = write("a.safetensors", len(header).to_bytes(8, "little") + header + bytes(size))
    stored = read_header(path)["w"]
    assert (stored.dtype, stored.shape, stored.start) == (dtype, (2,), 8 + len(header))


def test_a_damaged_index_is_named(write):
    folder = write("model.safetensors.index.json", {"weight_map": {"w": 1}}).parent
    write("model-1.safetensors", b"", folder)
    with pytest.raises(ConfigError, match=r"index\.json, weight_map: w is 1"):
        missing_shards(folder)
