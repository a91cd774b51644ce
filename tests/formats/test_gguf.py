"""The quantisation of files that the `gguf` package writes."""

import gguf
import numpy as np
import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.formats import gguf as ours

TYPES = gguf.GGMLQuantizationType


def write(path, *kinds, file_type=None, parts=None):
    """Write one matrix of each type, the first being the largest."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "潮"])
    writer.add_token_scores([0.5, 1.5])
    if file_type is not None:
        writer.add_file_type(file_type)
    if parts:
        writer.add_uint16("split.count", parts)
    for number, kind in enumerate(kinds):
        matrix = np.ones((8 - number, 32), np.float32)
        writer.add_tensor(f"blk.{number}.weight", gguf.quantize(matrix, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantization(path, declared=None):
    return ours.with_gguf(LLMSpec("m", quantization=declared), path).quantization


@pytest.mark.parametrize(
    ("kinds", "metadata", "name"),
    [
        ([TYPES.F32, TYPES.F16, TYPES.BF16], {}, None),
        ([TYPES.F32, TYPES.Q8_0], {}, "q8_0"),
        ([TYPES.Q4_0, TYPES.Q8_0], {"file_type": gguf.LlamaFileType.MOSTLY_F16}, "q4_0"),
        ([TYPES.Q5_0, TYPES.Q8_0], {"file_type": gguf.LlamaFileType.MOSTLY_Q4_K_M}, "q4_k_m"),
        ([TYPES.F16], {"file_type": gguf.LlamaFileType.MOSTLY_Q8_0}, None),
        ([], {"file_type": gguf.LlamaFileType.MOSTLY_Q8_0, "parts": 3}, "q8_0"),
    ],
)
def test_the_type_is_read_from_the_file(tmp_path, kinds, metadata, name):
    assert quantization(write(tmp_path / "m.gguf", *kinds, **metadata)) == name


def test_a_declared_name_is_kept_unless_the_file_contradicts_it(tmp_path):
    eight, plain = write(tmp_path / "8.gguf", TYPES.Q8_0), write(tmp_path / "16.gguf", TYPES.F16)
    assert quantization(eight, "int8") == "int8"
    for path, declared in ((eight, "q4_k_m"), (eight, "float16"), (plain, "q8_0")):
        with pytest.raises(ConfigError, match=f"says quantization={declared}, but .*{path.name}"):
            quantization(path, declared)


def test_another_kind_of_file_changes_nothing(tmp_path):
    (path := tmp_path / "m.bin").write_text("other weights")
    assert quantization(path, "fp8") == "fp8"


def test_a_header_that_is_cut_short_or_damaged_is_named(tmp_path):
    whole = write(path := tmp_path / "m.gguf", TYPES.Q8_0).read_bytes()
    for end in range(4, whole.index(b"blk.0") + 40, 7):
        for rest in (b"", b"\xff" * 64):
            path.write_bytes(whole[:end] + rest)
            if not rest or end < whole.index(b"blk.0"):
                with pytest.raises(ConfigError, match=r"m\.gguf: .*GGUF"):
                    ours.read_gguf(path)


def test_the_tables_agree_with_the_gguf_package():
    for kind in TYPES:
        is_plain = gguf.GGML_QUANT_SIZES[kind][0] == 1
        assert (kind in ours.PLAIN_TYPES) == is_plain
        assert ours.TENSOR_TYPES.get(kind, kind.name.lower()) == kind.name.lower()
    for kind in gguf.LlamaFileType:
        if kind in ours.FILE_TYPES:
            assert kind.name.lower().removesuffix("_moe") == f"mostly_{ours.FILE_TYPES[kind]}"
