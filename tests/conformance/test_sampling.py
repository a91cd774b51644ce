"""Each sampling setting has its effect, or is refused. None is ignored."""

import pytest

from .checks import ask, assert_beams, assert_greedy, refuses, run, tolerance, true_rows

HOT = {"temperature": 3.0}
REPEATS = "red green blue " * 6 + "red"


def ranks(llm, output):
    """Of each token in the model's own order, from 0, giving ties the benefit."""
    rows = zip(true_rows(llm, output), output.token_ids, strict=True)
    return [int((row > row[token] + tolerance(llm)).sum()) for row, token in rows]


def samples(llm, **settings):
    seeds = (0, 1) if "seed" in llm.info.features else (None, None)
    prompts = ("I think that", "The")
    return llm.generate([ask(p, **settings, seed=s) for p, s in zip(prompts, seeds, strict=True)])


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 1, **HOT, "seed": 3}], ids=str)
def test_greedy_by_another_name(engine, settings):
    assert_greedy(engine, run(engine, **settings))


def test_a_lone_temperature_samples_the_whole_vocabulary(engine):
    if refuses(engine, **HOT):
        return
    assert max(ranks(engine, run(engine, **HOT))) > 100


def test_top_k_bounds_the_rank(engine):
    if refuses(engine, top_k=3):
        return
    found = [rank for output in samples(engine, top_k=3, **HOT) for rank in ranks(engine, output)]
    assert 0 < max(found) < 3


def test_top_p_bounds_the_mass(engine):
    if refuses(engine, top_p=0.5):
        return
    ahead = [
        row.exp()[row > row[token] + tolerance(engine)].sum()
        for output in samples(engine, top_p=0.5)
        for row, token in zip(true_rows(engine, output), output.token_ids, strict=True)
    ]
    assert 0 < max(ahead) < 0.5


def test_top_p_decays_to_its_floor(engine):
    settings = {**HOT, "top_p": 0.9, "top_p_decay": 1e-6, "top_p_min": 1e-6, "top_p_reset_ids": 1}
    if refuses(engine, **settings):
        return
    found = [ranks(engine, output) for output in samples(engine, **settings)]
    assert any(each[0] for each in found)
    assert not any(rank for each in found for rank in each[1:])


def test_a_seed_repeats_and_another_differs(engine):
    if refuses(engine, seed=1, top_k=50):
        return
    settings = {**HOT, "top_k": 50, "max_new_tokens": 3}
    first, other, again = (
        run(engine, "The", **settings, seed=seed).token_ids for seed in (1, 2, 1)
    )
    assert first == again != other


@pytest.mark.parametrize("name", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_a_penalty_counts_the_prompt_too(engine, name):
    if refuses(engine, **{name: 20.0}):
        return
    assert run(engine, REPEATS, max_new_tokens=1).token_ids[0] in engine.encode(REPEATS)
    tokens = run(engine, REPEATS, max_new_tokens=2, **{name: 20.0}).token_ids
    assert not set(tokens) & set(engine.encode(REPEATS))


@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_beams_differ_and_come_best_first(target, length_penalty):
    llm, settings = target["beams"], {"beam_width": 3, "length_penalty": length_penalty}
    if refuses(llm, **settings):
        return
    assert_beams(llm, run(llm, **settings, max_new_tokens=4), 3, length_penalty)


def test_a_diversity_rate_spreads_the_beams(target):
    llm, settings = target["beams"], {"beam_width": 3, "max_new_tokens": 4, "early_stopping": False}
    if refuses(llm, **settings, beam_search_diversity_rate=50.0):
        return
    plain, spread = (run(llm, **settings, beam_search_diversity_rate=rate) for rate in (0.0, 50.0))
    starts = [len({beam.token_ids[0] for beam in output.beams}) for output in (plain, spread)]
    assert starts[0] < starts[1] == 3
