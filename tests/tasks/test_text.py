"""The text workload on healthy engines, and on each fault that it is there to catch."""

import copy
from dataclasses import replace

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.tasks.text.task import Text
from tests.standin.fixtures import load, release, variant  # noqa: F401
from tests.support.bench import Bench

from .planting import parts, short_verdict

BOS = "<|padding|>"


@pytest.fixture(scope="module")
def bench(pythia):
    return Bench(pythia, Text(), name="pythia-14m")


@pytest.fixture(scope="module")
def healthy(bench):
    return bench.engine()


@pytest.fixture(scope="module")
def with_bos(pythia, tmp_path_factory):
    """Pythia with a tokenizer that adds a BOS, and a chat template that writes one."""
    single = [{"SpecialToken": {"id": BOS, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {"type": "TemplateProcessing", "single": single, "pair": single}
    processor["special_tokens"] = {BOS: {"id": BOS, "ids": [1], "tokens": [BOS]}}
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    folder = variant(
        pythia,
        tmp_path_factory.mktemp("bos") / "model",
        tokenizer={"post_processor": processor},
        tokenizer_config={
            "bos_token": BOS,
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": template,
        },
    )
    return Bench(folder, Text())


class Rewritten:
    """An engine whose beams pass through `change`, or whose features are fewer."""

    def __init__(self, llm, change=lambda beam: beam, without=()):
        self.encode, self.decode, self.llm, self.change = llm.encode, llm.decode, llm, change
        self.deployment, self.token_texts = llm.deployment, llm.token_texts
        self.info = replace(llm.info, features=set(llm.info.features) - set(without))

    def generate(self, requests):
        outputs = self.llm.generate(requests)
        return [replace(out, beams=[self.change(out.beams[0])]) for out in outputs]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_engine_passes_and_says_what_the_model_lacks(bench, dtype):
    verdict = bench.verdict(dtype=dtype)
    # In bfloat16, rounding moves this model so far that no choice is clear.
    lacking = "clear choices" if dtype == "bfloat16" else "chat template"
    assert verdict.status == ("inconclusive" if dtype == "bfloat16" else "passed"), verdict
    assert lacking in parts(verdict, "not checked")
    assert lacking in verdict.summary
    # Pythia's one end token leads by 0.05 nats, so in half precision only end_id is sure to come.
    unsure = set() if dtype == "float32" else {"clear choices", "end token"}
    assert parts(verdict, "not checked") - unsure == {"chat template"}, verdict


@pytest.mark.parametrize(
    ("fault", "broken"),
    [
        ("split-stop-word", {"stop words"}),
        ("streamed-stop-word", {"stop words"}),
        ("broken-character", {"streaming", "split characters"}),
        ("ignored-eos", {"end token", "end_id"}),
        ("ignored-min-length", {"min_length"}),
    ],
)
def test_a_fault_breaks_its_own_parts(bench, fault, broken):
    verdict = bench.verdict(fault)
    assert (verdict.status, parts(verdict, "broken")) == ("regression", broken), verdict


def test_short_misses_them_all(pythia):
    assert short_verdict(pythia, "text").status == "passed"


def test_one_bos_passes_and_two_fail(with_bos):
    verdict = with_bos.verdict()
    assert (verdict.status, parts(verdict, "not checked")) == ("passed", set()), verdict
    llm = with_bos.engine("doubled-bos")
    assert llm.encode("Hello").count(1) == 1
    verdict = with_bos.judge(llm)
    assert parts(verdict, "broken") >= {"prompt tokens", "chat template"}
    assert "from position 1" in str(verdict)
    assert f"'{BOS}The recipe' in place of" in str(verdict)


def test_text_and_tokens_that_are_lost_are_seen(bench, healthy):
    def lossy(beam):
        return replace(beam, text=beam.text[1:], token_ids=beam.token_ids[2:])

    verdict = bench.judge(Rewritten(healthy, lossy))
    assert parts(verdict, "broken") >= {"decoding", "max_new_tokens", "clear choices"}, verdict


def test_what_an_engine_lacks_never_counts_as_held(bench, healthy):
    lacking = {"min_length", "ignore_eos", "end_id"}
    verdict = bench.judge(Rewritten(healthy, without={*lacking, "stream"}))
    assert parts(verdict, "not checked") == {*lacking, "streaming", "chat template"}
    assert verdict.status == "inconclusive"
    assert "leave_out: [streaming, end_id, min_length, ignore_eos]" in verdict.summary
    lenient = copy.copy(bench)
    lenient.task = Text(leave_out=[*lacking, "streaming"])
    assert lenient.judge(Rewritten(healthy, without={*lacking, "stream"})).status == "passed"
    blind = Rewritten(healthy, without=["token_ids"])
    assert bench.judge(blind).status == "inconclusive"


def test_the_tensorrt_llm_backend_passes_on_the_stand_in(bench, load):  # noqa: F811
    verdict = bench.judge(load("1.3"))
    assert (verdict.status, parts(verdict, "not checked")) == ("passed", {"chat template"}), verdict


@pytest.mark.parametrize("names", ["streaming", ["streeming"]])
def test_only_parts_can_be_left_out(names):
    with pytest.raises(ConfigError, match="streaming"):
        Text(leave_out=names)
