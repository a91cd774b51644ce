"""The embedded engine and the oracle, against adapters merged into the weights by PEFT."""

import io
import tarfile
from dataclasses import replace

import peft
import pytest
import torch

from pytest_trtllm.backends import adapter_files as files
from pytest_trtllm.backends.transformers import loading
from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.core.generation import Adapter
from pytest_trtllm.store.adapters import make_adapter
from tests.support import models
from tests.support.bench import LocalOracle

from .asking import ask, scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@torch.no_grad()
def merged_scores(folder, adapter, output):
    model = loading.load_model(str(folder), "float32")
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter.path).merge_and_unload()
    prompt, tokens = output.prompt_token_ids, output.token_ids
    inputs = {"input_ids": [*prompt, *tokens[:-1]]}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": prompt, "decoder_input_ids": [0, *tokens[:-1]]}
    logits = model(**{name: torch.tensor([ids]) for name, ids in inputs.items()}).logits
    return logits[0, -len(tokens) :].log_softmax(-1)[range(len(tokens)), tokens].tolist()


def assert_served(folder, adapters):
    # Rows end at different steps, so that the batch shrinks.
    requests = [ask(a, "The tide" + " rose" * n, 2 + n) for n, a in enumerate(adapters)]
    engine = models.engine(folder, dtype="float32", lora={})
    oracle = LocalOracle(models.deployment(folder))
    for adapter, ours, truth in zip(
        adapters, engine.generate(requests), oracle.generate(requests), strict=True
    ):
        wanted = pytest.approx(merged_scores(folder, adapter, truth), abs=2e-4)
        assert scores(ours) == wanted
        assert scores(truth) == wanted
        assert not adapter or merged_scores(folder, None, truth) != wanted


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt_neox", "gpt2", "opt", "t5"])
def test_seeded_adapters_share_a_batch_with_the_base(tiny, tmp_path, family):
    first, second = (
        make_adapter(tmp_path / str(rank), tiny(family), seed=rank, rank=rank) for rank in (2, 8)
    )
    assert_served(tiny(family), [first, None, second])


@pytest.mark.parametrize("rslora", [False, True])
def test_an_adapter_that_peft_saved_with_patterns(tiny, tmp_path, rslora):
    config = peft.LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules=r".*\.(q_proj|v_proj|up_proj)",
        rank_pattern={"v_proj": 2, "layers.1.mlp.up_proj": 16},
        alpha_pattern={"layers.0.self_attn.q_proj": 1, "up_proj": 9},
        use_rslora=rslora,
        lora_dropout=0.5,
        init_lora_weights=False,
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(loading.load_model(str(tiny("llama")), "float32"), config)
    model.save_pretrained(tmp_path)
    assert_served(tiny("llama"), [None, Adapter(tmp_path)])


@pytest.mark.parametrize(
    ("dtype", "variants", "error"), [("float32", 1, 2e-4), ("float16", 3, 0.05)]
)
def test_every_variant_of_the_floor_keeps_the_adapter(tiny, tmp_path, dtype, variants, error):
    oracle = LocalOracle(models.deployment(tiny("llama")))
    request = ask(make_adapter(tmp_path, tiny("llama")))
    (truth,) = oracle.generate([request])
    runs = oracle.force_decode([request], [truth.token_ids], dtype)
    assert len(runs) == variants
    for (steps,) in runs.values():
        found = [step[token] for step, token in zip(steps, truth.token_ids, strict=True)]
        assert found == pytest.approx(scores(truth), abs=error)


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt_neox", "falcon", "gpt2"])
def test_the_last_rows_of_an_archive_change_the_values_and_no_others_do(tiny, tmp_path, family):
    """Each family orders Q, K and V in its own way; its KV cache shows where the rows went."""
    adapter = make_adapter(tmp_path / "a.nemo", tiny(family))
    with tarfile.open(adapter.path) as archive:
        data = archive.extractfile("model_weights.ckpt").read()
    down, up, *_ = (w.float() for w in torch.load(io.BytesIO(data), weights_only=True).values())
    llm = models.engine(tiny(family), dtype="float32", lora={"source": "nemo"})
    engine, read = llm.engine, []
    first = engine.model.get_submodule(next(iter(engine.adapters.fitter.read(adapter))))
    first.register_forward_pre_hook(lambda _, args: read.append(args[0]))
    batch = engine.batch([engine.row(ask(one)) for one in (None, adapter)])
    with torch.no_grad():
        batch.prefill()
    base, changed = next(iter(batch.cache))[1].transpose(1, 2).flatten(2)
    wanted = read[0][1] @ down.T @ up[-base.shape[1] :].T
    assert wanted.abs().max() > 0.1
    assert torch.allclose(changed - base, wanted, atol=1e-4)


def test_adapters_are_evicted_and_come_back_the_same(tiny, tmp_path, monkeypatch):
    llm = models.engine(tiny("llama"), dtype="float32", lora={"gpu": 2, "cpu": 3})
    adapters = [make_adapter(tmp_path / str(n), tiny("llama"), seed=n) for n in range(5)]
    first = [scores(output) for output in llm.generate(list(map(ask, adapters)))]
    assert len(set(map(tuple, first))) == 5
    reads, read = [], files.read
    monkeypatch.setattr(files, "read", lambda adapter: reads.append(adapter.path) or read(adapter))
    for number in (4, 2, 0):  # in the model, in host memory, on disk
        (output,) = llm.generate([ask(adapters[number])])
        assert scores(output) == pytest.approx(first[number], abs=1e-4)
    assert reads == [adapters[0].path]
    held = [name for name, _ in llm.engine.model.named_parameters() if "q_proj.lora_A" in name]
    assert len(held) == 2 * 2  # layers and slots


def test_a_prefix_cache_forgets_an_adapter_that_was_replaced(tiny, tmp_path):
    cache = {"kv_cache_config": {"tokens_per_block": 4}}
    llm = models.engine(tiny("llama"), dtype="float32", lora={}, options=cache)
    old, new = (make_adapter(tmp_path / f"{seed}", tiny("llama"), seed=seed) for seed in (0, 1))
    cold, warm, other = (llm.generate([ask(adapter)])[0] for adapter in (old, old, new))
    assert (cold.cached_tokens, other.cached_tokens) == (0, 0)
    assert warm.cached_tokens > 0
    weights = "adapter_model.safetensors"
    (tmp_path / "0" / weights).write_bytes((tmp_path / "1" / weights).read_bytes())
    assert scores(llm.generate([ask(old)])[0]) == pytest.approx(scores(other), abs=1e-4)


def test_beams_keep_their_adapter(tiny, tmp_path):
    adapter = make_adapter(tmp_path, tiny("llama"))
    request = replace(ask(adapter), sampling=replace(ask(None).sampling, beam_width=3))
    llm = models.engine(tiny("llama"), dtype="float32", lora={}, max_beam_width=3)
    (output,) = llm.generate([request])
    assert scores(output) == pytest.approx(merged_scores(tiny("llama"), adapter, output), abs=2e-4)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (None, r"Add lora=\{\} to the test's llm marker"),
        ({"max_rank": 4}, "raise lora.max_rank to 8"),
        ({"targets": ["q_proj"]}, "add v_proj to lora.targets"),
        ({"source": "nemo"}, "set lora.source to 'hf'"),
    ],
)
def test_an_adapter_must_fit_the_room(tiny, tmp_path, lora, message):
    adapter = make_adapter(tmp_path, tiny("llama"), targets=["q_proj", "v_proj"])
    with pytest.raises(Unsupported, match=message):
        models.engine(tiny("llama"), lora=lora).generate([ask(adapter)])


def test_the_host_must_hold_what_the_model_holds(tiny):
    with pytest.raises(ConfigError, match=r"lora\.cpu is 1, below lora\.gpu"):
        models.engine(tiny("llama"), lora={"gpu": 2, "cpu": 1})
