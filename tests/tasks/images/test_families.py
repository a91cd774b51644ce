"""The oracle reads images as transformers' own `generate` does, whatever the family's way."""

from dataclasses import replace

import pytest
import torch

from pytest_trtllm import OutputConfig, Request, SamplingConfig
from pytest_trtllm.backends.transformers import anatomy, loading
from pytest_trtllm.tasks.task import DATA
from tests.support import models, vision
from tests.support.bench import LocalOracle

pytestmark = pytest.mark.slow
FILES = [DATA / "images" / "harbour.jpg", DATA / "images" / "logo-alpha.png"]
STEPS = SamplingConfig(max_new_tokens=6, ignore_eos=True)
REQUEST = Request("What?", STEPS, OutputConfig(logprobs=5), images=FILES)


@pytest.mark.parametrize("family", [vision.idefics3, vision.gemma3, vision.qwen2_vl, vision.mllama])
def test_decoding_and_teacher_forcing_agree_with_generate(family, tmp_path):
    oracle = LocalOracle(models.deployment(family(tmp_path)))
    model = loading.load_model(str(tmp_path), "float32", with_vision=True)
    assert anatomy.vision_layers(model)
    assert anatomy.connector(model)
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(
        **oracle.tokenizer.vision.inputs(REQUEST), max_new_tokens=6, eos_token_id=None, **settings
    )
    expected = torch.cat(generated.logits).log_softmax(-1)
    tokens = expected.argmax(-1).tolist()

    [output, other] = oracle.generate([REQUEST, replace(REQUEST, images=FILES[:1] * 2)])
    assert list(output.token_ids) == tokens
    assert output.logprobs[0] != pytest.approx(dict(other.logprobs[0]), abs=1e-3)
    [scored] = oracle.score_paths([REQUEST], [tokens], "float32")
    for steps in (output.logprobs, scored):
        chosen = [step[token] for step, token in zip(steps, tokens, strict=True)]
        assert chosen == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)


def test_a_generated_image_token_is_plain_text(tmp_path):
    engine = models.engine(vision.idefics3(tmp_path), dtype="float32")
    path = [40, vision.IMAGE_TOKEN, 41, 42, 43, 44]
    [decoded, prefilled] = engine.generate(
        [replace(REQUEST, forced=path), replace(REQUEST, prefix=path[:3])]
    )
    assert dict(prefilled.logprobs[0]) == pytest.approx(
        {token: decoded.logprobs[3][token] for token in prefilled.logprobs[0]}, abs=1e-4
    )
