"""Three LoRA tests in the style of TensorRT-LLM's own, with generated adapters.

Run them with `pytest examples/llm-api`, and add `--trtllm-backend transformers` on a CPU.
"""

from functools import partial
from pathlib import Path

import pytest

from pytest_trtllm import (
    KvCacheConfig,
    LoraConfig,
    LoRARequest,
    SamplingParams,
    make_adapter,
    similar,
)

pytestmark = pytest.mark.accuracy
# A small Phi-3, whose Q, K and V are one module, as are its gate and up projections.
random_phi3 = pytest.mark.llm(str(Path(__file__).with_name("phi3")), no_weights=True)
PROMPTS = ["The capital of France is", "To boil an egg, first"]
ENGINE = {"dtype": "float32", "cuda_graph_config": None}


def tokens_of(outputs):
    """Return each output's token ids, as a model with random weights writes no readable text."""
    return [output.outputs[0].token_ids for output in outputs]


@random_phi3
@pytest.mark.parallel(tp=2)
def test_fused_modules_at_tp2_match_tp1(llm_class, llm_model_dir, tmp_path):
    """An adapter of a fused module must be split over the ranks as the module's weights are."""
    path = make_adapter(tmp_path / "a", llm_model_dir, targets=["qkv_proj", "gate_up_proj"]).path
    params = SamplingParams(max_tokens=12, ignore_eos=True)
    adapted = {}
    for size in (1, 2):
        config = LoraConfig(lora_dir=[path], max_lora_rank=8)
        with llm_class(
            llm_model_dir, tensor_parallel_size=size, lora_config=config, **ENGINE
        ) as llm:
            outputs = llm.generate(PROMPTS, params, lora_request=LoRARequest("fused", 0, path))
            adapted[size] = tokens_of(outputs)
            # An engine that ignored the adapter at both sizes would agree with itself too.
            assert adapted[size] != tokens_of(llm.generate(PROMPTS, params))
    assert adapted[2] == adapted[1]


@random_phi3
def test_many_adapters_through_few_slots(llm_class, llm_model_dir, tmp_path):
    """An adapter that was evicted must give the same tokens when it is loaded again."""
    paths = [make_adapter(tmp_path / f"{seed}", llm_model_dir, seed=seed).path for seed in (1, 2)]
    # Each id takes a slot of its own, so two folders are enough to overflow the caches.
    adapters = [LoRARequest(f"user-{number}", number, paths[number % 2]) for number in range(6)]
    config = LoraConfig(lora_dir=paths[:1], max_lora_rank=8, max_loras=2, max_cpu_loras=2)
    params = SamplingParams(max_tokens=12, ignore_eos=True)
    llm = llm_class(llm_model_dir, lora_config=config, **ENGINE)
    try:
        calls = [
            tokens_of(llm.generate(PROMPTS[:1] * 2, params, lora_request=adapters[first:][:2]))
            for first in (0, 2, 4, 0, 4, 2)
        ]
    finally:
        llm.shutdown()
    first_adapter, second_adapter = calls[0]
    assert first_adapter != second_adapter
    assert calls == [calls[0]] * len(calls)


@pytest.mark.llm("HuggingFaceTB/SmolLM2-135M-Instruct")
def test_a_mixed_batch_gives_the_expected_texts(llm_class, llm_model_dir, tmp_path):
    """Each request of a batch must get its own adapter. The texts are those that PEFT gives."""
    targets = ["q_proj", "k_proj", "v_proj"]
    make = partial(make_adapter, model_dir=llm_model_dir, targets=targets)
    first = LoRARequest("first", 1, make(tmp_path / "first", seed=1).path)
    second = LoRARequest("second", 2, make(tmp_path / "second", seed=2).path)
    cases = [
        (PROMPTS[0], None, " Paris. Paris is the largest city in France and", "Paris"),
        (PROMPTS[1], None, ", you need to heat it up. This is", "heat"),
        (PROMPTS[1], first, " and to the following the to his the first to", "the following"),
        (PROMPTS[0], second, " to be your own to be your own to be", "your own"),
        (PROMPTS[1], second, ", there was to be a second, and then", "a second"),
    ]
    prompts, adapters, texts, keywords = map(list, zip(*cases, strict=True))
    with llm_class(
        llm_model_dir,
        lora_config=LoraConfig(lora_target_modules=["attn_q", "attn_k", "attn_v"], max_lora_rank=8),
        kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=0.4),
        **ENGINE,
    ) as llm:
        outputs = llm.generate(prompts, SamplingParams(max_tokens=10), lora_request=adapters)
    for output, text, keyword in zip(outputs, texts, keywords, strict=True):
        assert similar(output.outputs[0].text, text) or keyword in output.outputs[0].text
