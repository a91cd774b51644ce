"""`embedding` and `rerank` through the routes of vLLM and llama.cpp, with mocks of them."""

import json
import math

import pytest

from pytest_trtllm.core.pooling import PoolingBatch
from pytest_trtllm.tasks.pooling.comparison import OVERLONG
from tests.support.encoders import engine
from tests.support.openai_servers import serving


class Mock:
    """Answers from the embedded engine. Both servers sort a reranker's results by score."""

    def __init__(self, owner, backend):
        self.owner, self.backend = owner, backend

    def handle(self, http):
        if http.path == "/v1/models":
            return http.send(200, {"data": [{"id": "served", "owned_by": self.owner}]})
        if http.path not in ("/v1/embeddings", "/v1/rerank"):
            return http.send(404, {})
        body = json.loads(http.rfile.read(int(http.headers["Content-Length"])))
        limit = body.get("truncate_prompt_tokens") if self.owner == "vllm" else None
        batch = PoolingBatch(body.get("input") or body["documents"], body.get("query"), None, limit)
        vectors = list(enumerate(self.backend.vectors(batch)))
        if http.path == "/v1/embeddings":
            return http.send(200, {"data": [{"index": i, "embedding": v} for i, v in vectors]})
        if self.owner == "llamacpp":
            vectors = [(i, [math.log(score / (1 - score))]) for i, [score] in vectors]
        ranked = sorted(vectors, key=lambda entry: entry[1], reverse=True)
        return http.send(
            200, {"results": [{"index": i, "relevance_score": s} for i, [s] in ranked]}
        )


def verdict_on(bench, owner, **options):
    with serving(Mock(owner, engine(bench.folder, options=options))) as url:
        server = engine(bench.folder, backend="openai", url=url, dtype="float32")
        return bench.run(server).verdict()


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
@pytest.mark.parametrize("kind", ["embedding", "rerank"])
def test_a_healthy_server_passes(benches, kind, owner):
    verdict = verdict_on(benches[kind], owner)
    assert verdict.status == "passed", verdict
    cuts_inputs = owner == "vllm"
    assert (OVERLONG in verdict.data["stage_errors"]) == cuts_inputs
    assert bool(verdict.data.get("notices")) != cuts_inputs


def test_a_server_with_the_wrong_pooling_fails(benches):
    verdict = verdict_on(benches["embedding"], "vllm", fault="wrong-pooling")
    assert verdict.status == "regression"
    assert verdict.data["fault"] == "CLS pooling in place of mean pooling"
