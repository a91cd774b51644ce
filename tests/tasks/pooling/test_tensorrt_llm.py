"""`embedding` and `rerank` on the tensorrt-llm backend, with the stand-in."""

import json
import shutil

import pytest

from pytest_trtllm.core.errors import Unsupported
from tests.standin import harness
from tests.support.encoders import PoolingBench, engine, write_sentence_files

pytestmark = pytest.mark.slow
ON_GPU = {"backend": "tensorrt-llm", "device": "auto"}


@pytest.fixture(scope="module")
def qwen3(benches, tmp_path_factory):
    import torch
    import transformers

    source, folder = benches["rerank"].folder, tmp_path_factory.mktemp("qwen3")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    config = transformers.Qwen3Config(
        **sizes, vocab_size=160, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.2
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.Qwen3ForCausalLM(config).save_pretrained(folder)
    shutil.copy(source / "vocab.txt", folder)
    tokenizer = {"tokenizer_class": "BertTokenizer"}
    tokenizer["model_input_names"] = ["input_ids", "attention_mask"]
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    write_sentence_files(folder, pooling_mode="lasttoken")
    return PoolingBench(folder, ["float32"])


def test_a_bert_reranker_passes_in_float16_within_the_engines_limits(benches):
    with harness.installed("1.3"):
        llm = engine(benches["rerank"].folder, **ON_GPU, max_batch_size=5, max_num_tokens=200)
        verdict = benches["rerank"].run(llm).verdict()
    assert (verdict.status, llm.info.precision.dtype) == ("passed", "float16"), verdict


def test_a_reranker_that_drops_the_token_types_fails(benches):
    with harness.installed("1.3"):
        llm = engine(benches["rerank"].folder, **ON_GPU)
        encode = llm._llm.encode
        llm._llm.encode = lambda inputs, token_type_ids: encode(inputs)
        verdict = benches["rerank"].run(llm).verdict()
    assert (verdict.status, verdict.data["fault"]) == ("regression", "missing token types")


def test_a_qwen3_embedding_model_passes(qwen3):
    with harness.installed("1.3"):
        verdict = qwen3.run(engine(qwen3.folder, **ON_GPU, dtype="float32")).verdict()
    assert verdict.status == "passed", verdict


@pytest.mark.parametrize(
    ("release", "kind", "fields", "reason"),
    [
        ("1.2", "rerank", {}, "no LLM.encode"),
        ("1.3", "embedding", {}, "no model class"),
        ("1.3", "rerank", {"dtype": "bfloat16"}, "set dtype to float16"),
    ],
)
def test_what_the_library_cannot_run_is_refused(benches, release, kind, fields, reason):
    with harness.installed(release), pytest.raises(Unsupported, match=reason):
        engine(benches[kind].folder, **ON_GPU, **fields)
