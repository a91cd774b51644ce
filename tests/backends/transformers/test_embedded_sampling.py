"""The embedded engine's decode loop, with transformers' `generate` as an independent witness."""

import pytest
import torch

from pytest_trtllm.backends.transformers.sampler import Sampler, drawn_on_device
from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.sampling import OutputConfig, SamplingConfig
from tests.support import models

CATS = "The cat sat on the mat. The cat"
GERMAN = "translate English to German: Good morning, friends."


@pytest.fixture(scope="module")
def small(pythia):
    return models.engine(pythia, dtype="float32")


@pytest.fixture(scope="module", params=["pythia", "t5"])
def case(request, small, t5):
    """An engine, a prompt, and an end token that comes within a few steps."""
    if request.param == "t5":
        llm = models.engine(t5, dtype="float32")
        return llm, GERMAN, llm.info.end_ids[0]
    return small, CATS, run(small, CATS).token_ids[3]


def run(llm, prompt, **settings):
    return llm.generate([prompt], SamplingConfig(**{"max_new_tokens": 10, **settings}))[0]


def witness(llm, prompt, end, **settings):
    """Each sequence that `generate` gives, up to its end token."""
    ids, model = torch.tensor([llm.encode(prompt)]), llm.engine.model
    found = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        **{"max_new_tokens": 10, "do_sample": False, "eos_token_id": end, "pad_token_id": end},
        **settings,
    )
    rows = found[:, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()
    return [tuple(row[: row.index(end) + 1] if end in row else row) for row in rows]


def test_greedy_and_min_length(case):
    llm, prompt, end = case
    plain = run(llm, prompt, end_id=end)
    assert [plain.token_ids] == witness(llm, prompt, end)
    assert (plain.finish_reason, plain.token_ids[-1]) == ("stop", end)
    # Exactly one more than it writes unasked, which an error of one would show in.
    least = len(plain.token_ids)
    longer = run(llm, prompt, end_id=end, min_length=least).token_ids
    assert [longer] == witness(llm, prompt, end, min_new_tokens=least) != [plain.token_ids]
    assert run(llm, prompt, end_id=end, min_length=least - 1).token_ids == plain.token_ids


def test_repetition_penalty(case):
    llm, end = case[0], case[0].info.end_ids[0]
    prompt = "translate English to German: no no no no no no no"
    penalised = run(llm, prompt, repetition_penalty=3.0).token_ids
    assert [penalised] == witness(llm, prompt, end, repetition_penalty=3.0)
    assert penalised != run(llm, prompt).token_ids


def test_beams_with_a_length_penalty_and_early_stopping(case):
    llm, prompt, end = case
    distinct = 2
    if prompt == CATS:
        # Here beams end at many lengths, so that each of the settings changes the result.
        prompt, [end], distinct = "She said that", llm.encode(" the"), 3
    results = set()
    for penalty, early in ((0.0, True), (2.0, True), (2.0, False)):
        settings = {"length_penalty": penalty, "early_stopping": early}
        beams = run(llm, prompt, end_id=end, beam_width=3, **settings).beams
        found = [beam.token_ids for beam in beams]
        assert found == witness(llm, prompt, end, num_beams=3, num_return_sequences=3, **settings)
        results.add(tuple(found))
    assert len(results) == distinct


def test_a_diversity_rate_makes_later_siblings_pay(small):
    def starts(rate):
        output = run(small, CATS, beam_width=3, max_new_tokens=4, beam_search_diversity_rate=rate)
        return len({beam.token_ids[0] for beam in output.beams})

    assert starts(0.0) < starts(50.0) == 3


@pytest.mark.parametrize(("presence", "frequency"), [(3.0, 0.0), (0.0, 1.5), (-1.0, 2.0)])
def test_presence_is_paid_once_and_frequency_each_time(small, presence, frequency):
    penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
    sampling, prompt = SamplingConfig(max_new_tokens=10, **penalties), "no no no yes, " * 2
    [output] = small.generate([prompt], sampling, OutputConfig(generation_logits=True))
    seen = list(output.prompt_token_ids)
    for position, token in enumerate(output.token_ids):
        scores = output.beams[0].generation_logits[position]
        for other in set(seen):
            scores[other] -= presence + frequency * seen.count(other)
        assert scores[token] == max(scores)
        seen.append(token)
    assert output.token_ids != run(small, prompt).token_ids


def supports(tokens, **settings):
    """How many of ten near-equal tokens may be drawn, at first and after each of `tokens`."""
    sampler, logits = Sampler(SamplingConfig(**settings), (), ()), -1e-3 * torch.arange(10.0)
    sizes = [int((sampler.probabilities(logits) > 0).sum())]
    for token in tokens:
        assert sampler.choose(100 * torch.eye(10)[token], ()) == token
        sizes.append(int((sampler.probabilities(logits) > 0).sum()))
    return sizes


def test_top_p_decays_to_its_minimum_until_the_reset_token():
    decay = {"top_p": 0.85, "top_p_decay": 0.5}
    assert supports([1, 1], top_p=0.85) == [9, 9, 9]
    assert supports([1, 1, 1, 7], **decay) == [9, 5, 3, 2, 1]
    assert supports([1, 1, 1, 7, 1], **decay, top_p_min=0.25, top_p_reset_ids=7) == [
        9,
        5,
        3,
        3,
        9,
        5,
    ]


def test_top_p_is_a_share_of_what_top_k_leaves():
    assert supports([], top_k=4) == [4]
    assert supports([], top_k=4, top_p=0.6) == [3]


def test_end_id_takes_the_place_of_the_models_own(small):
    [end] = small.info.end_ids
    prompt = "    </div>\n\t</body>\n</html>"
    own = run(small, prompt)
    assert (own.token_ids[-1], own.finish_reason) == (end, "stop")
    assert end in run(small, prompt, end_id=5).token_ids[:-1]


def test_pad_id_fills_the_batch_and_changes_no_output(small):
    read, sampling = [], SamplingConfig(max_new_tokens=4, pad_id=77)
    table = small.engine.model.get_input_embeddings()
    with table.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
        padded, _ = small.generate([Request("The", sampling), Request(CATS, sampling)])
    assert set(read[0][0, :-1].tolist()) == {77}
    assert padded.token_ids == run(small, "The", max_new_tokens=4).token_ids


def test_a_gpus_way_to_draw_follows_the_weights_and_the_seed():
    weights = torch.tensor([0.0, 0.1, 0.0, 0.3, 0.0])

    def draws(seed):
        generator = torch.Generator().manual_seed(seed)
        return [drawn_on_device(weights, generator) for _ in range(2000)]

    tokens = draws(0)
    assert set(tokens) == {1, 3}
    assert tokens.count(3) / len(tokens) == pytest.approx(0.75, abs=0.04)
    assert draws(0) == tokens != draws(1)
