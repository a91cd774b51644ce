"""The quick ways with FP8 codes agree with the general ones."""

import pytest
import torch

from pytest_trtllm.backends.quantized import matrices, numbers
from pytest_trtllm.backends.quantized.layouts import Damaged, Weight
from pytest_trtllm.core.quantization import Scheme

EVERY_CODE = torch.arange(256, dtype=torch.uint8).view(numbers.E4M3)


@pytest.mark.parametrize("codes", [EVERY_CODE, EVERY_CODE[:127], EVERY_CODE[128:255]])
def test_every_code_has_the_value_that_torch_gives_it(codes):
    torch.testing.assert_close(
        numbers.as_float32(codes), codes.float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_values_are_rounded_as_torch_converts_them_even_halfway_between_two_codes(device):
    codes = EVERY_CODE[:127].float()
    halfway = (codes[1:] + codes[:-1]) / 2
    values = torch.cat([codes, halfway, halfway * 1.001, halfway * 0.999, torch.tensor([1e9])])
    values = torch.cat([values, -values])
    rounded = numbers.nearest_code(values.to(device), Scheme("float", 8))
    assert torch.equal(rounded.cpu(), values.clamp(-448, 448).to(numbers.E4M3).float())


def pair_of(largest_code=448):
    original = torch.randn(64, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    scale = original.float().abs().amax(1, keepdim=True) / largest_code
    codes = (original / scale).to(numbers.E4M3)
    scheme = Scheme("float", 8, block=(1, 0))
    exported = Weight(codes, scheme, scale, None, torch.arange(64), torch.zeros(96, dtype=int))
    return matrices.Pair(exported, Weight(original))


def test_a_sound_matrix_passes_both_ways():
    assert pair_of().is_plain_fp8()
    assert pair_of().not_nearest(0.5) is None


@pytest.mark.parametrize("change", [lambda code: code - 2, lambda code: code ^ 128, lambda _: 127])
def test_one_wrong_code_is_named(change):
    pair = pair_of()
    bits = pair.exported.codes.view(torch.uint8)
    column = int(pair.target[5].argmax())
    bits[5, column] = change(int(bits[5, column]))
    with pytest.raises(Damaged, match=f"in row 5, column {column}"):
        matrices.check(pair, exact=True)


def test_nearest_codes_under_a_scale_that_wastes_their_bits_fail():
    with pytest.raises(Damaged, match="holds 3 bits"):
        matrices.check(pair_of(largest_code=2**-8), exact=True)
