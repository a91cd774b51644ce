"""Whole runs on embedding models and rerankers, and how their kind is recognised."""

import json
import shutil

import pytest

from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.formats.model_kinds import check_same_pooling, read_pooling
from tests.support.encoders import write_sentence_files

OWN_TEST = """
    import pytest

    @pytest.mark.llm("embedding")
    def test_embed(llm):
        plain, long = llm.embed(["ferry", "a " * 500], max_tokens=64)
        assert len(plain) == len(long) == 32
        assert llm.embed(["ferry"], prompt_name="query") == llm.embed(["query: ferry"])

    @pytest.mark.llm("rerank")
    def test_score(llm):
        first, second = llm.score("when", ["at seven", "by ferry"])
        assert 0 < first < 1 and first != second
"""


def test_each_kind_gets_its_suite_and_its_call(project, benches):
    for kind, bench in benches.items():
        shutil.copytree(bench.folder, project.folder / kind)
    project.write("test_own.py", OWN_TEST)
    rows = [{"model": kind} for kind in benches]
    project.write("accuracy.yaml", {"backend": "transformers", "models": rows})
    flags = "--trtllm-config=accuracy.yaml", "--trtllm-backend=transformers", "--trtllm-record"
    outcome = project.pytest(*flags)
    assert (outcome.code, sorted(outcome.statuses)) == (0, ["ran"] * 2 + ["recorded"] * 2), outcome
    assert {result["gate"] for result in outcome.results} >= {"embedding", "rerank"}
    assert all(result["tokens"] for result in outcome.results)


def test_a_default_task_gives_way_to_the_models_own_and_a_chosen_one_is_refused(benches, tmp_path):
    from pytest_trtllm.core.settings import Settings
    from pytest_trtllm.formats.config import ConfigRow
    from pytest_trtllm.runner.cases import Planner
    from pytest_trtllm.runner.session import Session
    from tests.support.encoders import deployment

    session = Session(Settings(models_root=None), None)
    row = ConfigRow(fields={"model": "owner/on-the-hub"}, base=tmp_path, place="row")
    chosen = ConfigRow(fields=row.fields, base=tmp_path, place="row", suites=[("drift", {})])
    default_case, chosen_case = Planner(session.models, "transformers").suite_cases([row, chosen])
    reranker = deployment(benches["rerank"].folder)
    assert session.bind(reranker, default_case.task)[0].name == "rerank"
    with pytest.raises(Unsupported, match="--trtllm-suites rerank"):
        session.bind(reranker, chosen_case.task)


def test_a_checkpoint_that_pools_otherwise_is_refused(benches, tmp_path):
    checkpoint = shutil.copytree(benches["embedding"].folder, tmp_path / "checkpoint")
    pooling = read_pooling("m", checkpoint)
    check_same_pooling(pooling, checkpoint)
    write_sentence_files(checkpoint, pooling_mode="cls")
    with pytest.raises(ConfigError, match="mode is 'cls'"):
        check_same_pooling(pooling, checkpoint)


def test_a_backend_that_only_generates_says_so(inline, benches):
    outcome = inline.pytest(f"--trtllm-model={benches['rerank'].folder}", "--trtllm-backend=fake")
    assert (outcome.code, outcome.statuses) == (1, ["unsupported"]), outcome
    assert "--trtllm-url" in outcome.results[0]["summary"]


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_lasttoken": True}, "lasttoken"),
        ({"pooling_mode": "max"}, "max"),
    ],
)
def test_the_pooling_is_read_from_the_models_files(tmp_path, settings, mode):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["Qwen3ForCausalLM"]}))
    write_sentence_files(tmp_path, ["Pooling"], **settings)
    pooling = read_pooling("m", tmp_path)
    assert (pooling.kind, pooling.mode, pooling.normalised) == ("embedding", mode, False)


@pytest.mark.parametrize(
    ("steps", "settings", "reason"),
    [
        (["Pooling", "Dense"], {}, "Dense"),
        (["Pooling"], {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        (["Pooling"], {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
    ],
)
def test_a_step_that_the_oracle_lacks_is_refused(tmp_path, steps, settings, reason):
    write_sentence_files(tmp_path, steps, **settings)
    with pytest.raises(Unsupported, match=reason):
        read_pooling("m", tmp_path)
