"""`embedding` and `rerank` on the embedded engine: healthy ones pass, and faults are named."""

import math
from dataclasses import replace

import pytest

from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.core.pooling import PoolingBatch
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.pooling.comparison import ALONE, BATCHED, OVERLONG, PADDING, REORDERED
from tests.support.encoders import LIMIT, engine

KINDS = ["embedding", "rerank"]


def rules(verdict):
    return {finding["rule"] for finding in verdict.data["findings"]}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_healthy_engine_passes(benches, kind, dtype):
    verdict = benches[kind].verdict(dtype=dtype, max_batch_size=5)
    assert verdict.status == "passed", verdict
    counts = {name: stage["inputs"] for name, stage in verdict.data["stage_errors"].items()}
    assert counts == {ALONE: 48, BATCHED: 48, OVERLONG: 3}


@pytest.mark.parametrize("kind", KINDS)
def test_inputs_reach_the_limit_and_exceed_it(benches, kind):
    *rows, overlong = benches[kind].reference.rows
    assert max(tokens for row in rows for tokens in row["tokens"]) == LIMIT
    uncut = PoolingBatch(**{**overlong["batch"], "max_tokens": None})
    assert engine(benches[kind].folder).input_lengths(uncut) == [192, 120, 97]


@pytest.mark.parametrize(
    ("kind", "fault", "name"),
    [
        ("embedding", "wrong-pooling", "CLS pooling in place of mean pooling"),
        ("embedding", "no-normalisation", "a missing normalisation"),
        ("embedding", "no-prefix", "a missing prefix"),
        ("embedding", "pooled-padding", PADDING),
        ("embedding", "attended-padding", PADDING),
        ("embedding", "cut-left", "truncation at the wrong end"),
        ("embedding", "reordered", REORDERED),
        ("embedding", "scaled-matrix", None),
        ("rerank", "no-token-types", "missing token types"),
        ("rerank", "wrong-activation", "a missing sigmoid"),
        ("rerank", "attended-padding", PADDING),
        ("rerank", "cut-left", "truncation at the wrong end"),
        ("rerank", "reordered", REORDERED),
        ("rerank", "scaled-matrix", None),
    ],
)
def test_a_fault_fails_under_its_name(benches, kind, fault, name):
    verdict = benches[kind].verdict(dtype="float16", options={"fault": fault})
    assert (verdict.status, verdict.data.get("fault")) == ("regression", name), verdict


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (lambda vector: [math.nan, *vector[1:]], "not-finite"),
        (lambda vector: vector[:16], "wrong-size"),
        (lambda vector: vector[::-1], "outlier"),
    ],
)
def test_one_bad_output_fails(benches, damage, rule):
    run = benches["embedding"].run(engine(benches["embedding"].folder))
    first, *others = run.measured.output[BATCHED]
    output = {**run.measured.output, BATCHED: [damage(first), *others]}
    verdict = replace(run, measured=replace(run.measured, output=output)).verdict()
    assert (verdict.status, rules(verdict)) == ("regression", {rule})


def test_a_quantised_engine_needs_a_baseline_and_is_then_held_to_it(benches):
    bench = benches["embedding"]

    def run(fault, baseline=None):
        backend = engine(bench.folder, options={"fault": fault})
        backend.info = replace(backend.info, precision=Precision("float32", "int8"))
        return bench.run(backend, baseline)

    first = run("scaled-matrix")
    assert (first.verdict().status, rules(first.verdict())) == ("inconclusive", {"no-floor"})
    baseline = Reference(first.candidate().rows, {}, {})
    assert run("scaled-matrix", baseline).verdict().status == "passed"
    assert run("wrong-pooling", baseline).verdict().status == "regression"
    assert run("wrong-pooling").verdict().status == "regression"


def test_an_embedding_is_the_normalised_mean_of_the_prefixed_text(benches):
    import transformers

    backend = engine(benches["embedding"].folder)
    model = transformers.BertModel.from_pretrained(backend.deployment.model_dir)
    mean = model(**backend.tokenizer.raw("query: ferry", return_tensors="pt"))[0][0].mean(0)
    output, _ = backend.pool(PoolingBatch(["ferry", "a longer text"], prompt_name="query"))
    assert output.vector == pytest.approx((mean / mean.norm()).tolist(), abs=1e-5)


def test_what_cannot_be_honoured_is_refused(benches):
    folder = benches["embedding"].folder
    backend = engine(folder)
    with pytest.raises(ConfigError, match=f"max_tokens={LIMIT}"):
        backend.pool(PoolingBatch(["a " * LIMIT]))
    with pytest.raises(ConfigError, match="prompt_name"):
        backend.pool(PoolingBatch(["a"], prompt_name="passage"))
    with pytest.raises(Unsupported, match="needs a reranker"):
        backend.pool(PoolingBatch(["a"], query="b"))
    with pytest.raises(Unsupported, match=r"llm\.embed"):
        backend.generate(["a"])
    with pytest.raises(Unsupported, match="quantization"):
        engine(folder, quantization="int8")
