"""lm-evaluation-harness's tasks over real data, offline, beside its own `hf` backend."""

import json
import math
import re
from dataclasses import replace

import pytest
import yaml

from pytest_trtllm.core.errors import ConfigError, EngineError
from pytest_trtllm.core.generation import Beam, GenerationOutput
from pytest_trtllm.formats.mmlu import read_questions
from pytest_trtllm.tasks import suites
from tests.support import models
from tests.support.bench import Bench, context_of

from .pupil import SUMS, write_lines

LENGTH = 96
UNTIL = {"until": ["Question:", "\n\n"], "do_sample": False, "max_gen_toks": 8}
LAST_NUMBER = [{"function": "regex", "regex_pattern": r"(\d+)", "group_select": -1}]
FIRST = [{"function": "take_first"}]


def metrics(*names):
    return [{"metric": name} for name in names]


def write_task(folder, name, rows, **config):
    data = {"test": str(write_lines(folder / f"{name}.jsonl", rows))}
    config |= {"task": name, "dataset_path": "json", "test_split": "test"}
    config["dataset_kwargs"] = {"data_files": data, "cache_dir": str(folder / "cache")}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))


@pytest.fixture(scope="module")
def own(tmp_path_factory, shared):
    """A task of each kind of request, and one whose metric needs the whole corpus."""
    folder, data = tmp_path_factory.mktemp("tasks"), shared / "data"

    def lines(path):
        return [json.loads(line) for line in (data / path).read_text().splitlines()[:40]]

    questions = read_questions(data / "mmlu/test/world_religions_test.csv")[:40]
    write_task(
        folder,
        "religions",
        [{"q": q.text, "choices": q.choices, "gold": "ABCD".index(q.letter)} for q in questions],
        output_type="multiple_choice",
        doc_to_text="Question: {{q}}\nAnswer:",
        doc_to_choice="choices",
        doc_to_target="gold",
        num_fewshot=1,
        metric_list=metrics("acc", "acc_norm"),
    )
    write_task(
        folder,
        "problems",
        lines("gsm8k/test.jsonl"),
        doc_to_text="Question: {{question}}\nAnswer:",
        doc_to_target="{{answer.split('\n')[0]}}",
        generation_kwargs=UNTIL,
        metric_list=metrics("chrf"),
    )
    passages = [line for line in (data / "wikitext/test.txt").open() if len(line) > 300][:24]
    write_task(
        folder,
        "passages",
        [{"text": text[:600]} for text in passages],
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="text",
        metric_list=metrics("word_perplexity", "bits_per_byte"),
    )
    write_task(
        folder,
        "last_words",
        [
            dict(zip(("start", "word"), text[:200].rsplit(" ", 2), strict=False))
            for text in passages
        ],
        output_type="loglikelihood",
        doc_to_text="start",
        doc_to_target=" {{word}}",
        metric_list=metrics("perplexity", "acc"),
    )
    write_task(
        folder,
        "pears",
        SUMS,
        doc_to_text="prompt",
        doc_to_target="{{answer}}",
        generation_kwargs=UNTIL,
        filter_list=[
            {"name": "number", "filter": LAST_NUMBER + FIRST},
            {"name": "whole", "filter": FIRST},
        ],
        metric_list=metrics("exact_match"),
    )
    group = {"group": "both", "task": ["religions", "last_words"]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


def bench_of(model, own, name, **settings):
    settings |= {"tasks": [name], "include_path": own.name, "max_length": LENGTH}
    return Bench(model, *suites.tasks("lm_eval", settings, own.parent))


def theirs(model, own, name, **settings):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    from pytest_trtllm.tasks.benchmarks.harness_model import _task_manager

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lm_eval.evaluator, "add_env_info", dict)  # It takes seconds.
        found = lm_eval.simple_evaluate(
            HFLM(str(model), dtype="float32", device="cpu", max_length=LENGTH, batch_size=8),
            tasks=[name],
            task_manager=_task_manager(include_path=own, include_defaults=False),
            bootstrap_iters=0,
            **settings,
        )
    return found["results"][name]


def ours(bench):
    means = bench.task.means(list(bench.task.run(bench.engine()).values()))
    return {
        metric.name: metric.value(means[metric.name]) if metric.smooth else means[metric.name] / 100
        for metric in bench.task.metrics
    }


@pytest.mark.parametrize("name", ["religions", "problems", "passages", "last_words"])
def test_our_scores_are_those_of_its_hf_backend(pythia, own, name):
    wanted, found = theirs(pythia, own, name), ours(bench_of(pythia, own, name))
    assert any(found.values())
    scale = 100 if name == "problems" else 1
    assert found == pytest.approx({n: wanted[f"{n},none"] / scale for n in found}, rel=1e-4)


def test_so_are_they_through_a_chat_template(smollm, own):
    wanted = theirs(smollm, own, "last_words", apply_chat_template=True, limit=3)
    bench = bench_of(smollm, own, "last_words", apply_chat_template=True, samples=3)
    assert ours(bench)["perplexity"] == pytest.approx(wanted["perplexity,none"], rel=1e-4)


def test_each_filter_gives_a_metric_and_a_broken_model_fails(pupil, own):
    bench = bench_of(pupil, own, "pears")
    assert ours(bench) == {"exact_match,number": 1, "exact_match,whole": 0}
    assert bench.verdict().status == "passed"
    broken = bench.verdict("lost-head")
    assert broken.status == "regression"
    assert [finding["rule"] for finding in broken.data["findings"]] == ["worse"]
    assert re.fullmatch(r"exact_match,number \S+ \(original 100.0%\)", broken.data["shown"][0])
    assert "pears." not in json.dumps([bench.reference.rows, bench.reference.facts])


def test_a_group_is_one_check_and_built_in_names_are_known(pythia, own):
    task = bench_of(pythia, own, "both", samples=2).task
    assert [metric.name for metric in task.metrics] == ["acc"]
    assert [item.id for item in task.items][1:3] == ["last_words/1", "religions/0"]
    with pytest.raises(ConfigError, match="Did you mean 'hellaswag"):
        bench_of(pythia, own, "helaswag")


def test_through_a_worker_it_records_passes_and_fails(project, pythia, own):
    suite = {"lm_eval": {"tasks": "passages", "include_path": str(own), "max_length": LENGTH}}
    rows = [{}, {"options": {"fault": "lost-head"}}]
    model = {"model": str(pythia), "dtype": "float32", "suites": [suite], "configs": rows}
    project.write("a.yaml", {"backend": "transformers", "models": [model]})
    outcome = project.run("--trtllm-config=a.yaml", "--trtllm-record", HF_DATASETS_OFFLINE=1)
    assert sorted(outcome.statuses) == ["recorded", "regression"], outcome
    summary = r"REGRESSION: word_perplexity [\d.]+ \(original [\d.]+\) on 24 samples"
    assert re.search(summary, outcome.text)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("religions", {"metrics": ["ac"]}, "Did you mean 'acc'"),
        ("problems", {"max_new_tokens": LENGTH}, "no room for a prompt"),
        ("religions", {"samples": 0}, "samples is 0"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(pythia, own, name, settings, message):
    with pytest.raises(ConfigError, match=message):
        bench_of(pythia, own, name, **settings)


def test_one_nan_among_the_choices_is_no_mere_wrong_answer(pythia, own, monkeypatch):
    bench = bench_of(pythia, own, "religions", samples=2)
    generate = (engine := bench.engine()).generate

    def spoiled(requests):
        *others, last = generate(requests)
        steps = [dict.fromkeys(step, math.nan) for step in last.prompt_logprobs]
        return [*others, replace(last, prompt_logprobs=steps)]

    monkeypatch.setattr(engine, "generate", spoiled)
    with pytest.raises(EngineError, match="logprobs in religions are NaN"):
        bench.judge(engine)


def test_a_continuation_past_the_window_is_refused_and_not_cut(pythia, tmp_path):
    target = {"doc_to_text": "prompt", "doc_to_target": " pear" * (LENGTH + 1)}
    write_task(tmp_path, "overlong", SUMS[:2], output_type="loglikelihood", **target)
    with pytest.raises(ConfigError, match="97 tokens to score; raise max_length"):
        bench_of(pythia, tmp_path, "overlong")


def test_the_repeats_of_a_sampled_task_differ(pythia, tmp_path):
    sampled = {"generation_kwargs": {**UNTIL, "do_sample": True}, "repeats": 3}
    texts = {"doc_to_text": "prompt", "doc_to_target": "{{answer}}"}
    write_task(tmp_path, "votes", SUMS[:1], metric_list=metrics("exact_match"), **texts, **sampled)
    engine = (bench := bench_of(pythia, tmp_path, "votes")).engine()
    [sample] = bench.task.evaluation.run(engine, engine.generate).values()
    assert len(set(sample.responses[0])) == 3


def write_sums(folder, name, rows=SUMS[:2], **config):
    usual = {"doc_to_text": "prompt", "doc_to_target": "{{answer}}", "generation_kwargs": UNTIL}
    write_task(folder, name, rows, **{**usual, "metric_list": metrics("exact_match"), **config})


def prepared(model, folder, name, spec=None, **settings):
    """Return the task as it is planned, with no reference."""
    settings |= {"tasks": [name], "include_path": folder.name, "max_length": LENGTH}
    [task] = suites.tasks("lm_eval", settings, folder.parent)
    return task.bind(context_of(models.deployment(model, **spec or {})))


def with_template(pythia, folder, template):
    """Return pythia-14m with a chat template, and `<|padding|>` renamed to `[/THINK]`."""
    folder.mkdir()
    for path in pythia.iterdir():
        if "token" in path.name:
            (folder / path.name).write_text(path.read_text().replace("<|padding|>", "[/THINK]"))
        else:
            (folder / path.name).symlink_to(path)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def template_of(content):
    turn = "<{{ m.role }}>{{ " + content + " }}</{{ m.role }}>"
    ending = "{% if add_generation_prompt %}<assistant>{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}" + ending


@pytest.mark.parametrize("beams", [1, 3])
def test_num_beams_gives_the_texts_of_its_hf_backend(pythia, tmp_path, beams):
    from lm_eval.models.huggingface import HFLM

    settings = {**UNTIL, "until": ["Zebra"], "num_beams": beams}
    write_sums(tmp_path, "beams", generation_kwargs=settings)
    task = prepared(pythia, tmp_path, "beams", {"max_beam_width": beams})
    engine = models.engine(pythia, dtype="float32", max_beam_width=beams)
    samples = task.evaluation.run(engine, engine.generate).values()
    instances = task.evaluation.tasks["beams"].instances
    expected = HFLM(str(pythia), dtype="float32", device="cpu").generate_until(instances)
    assert [sample.responses[0][0] for sample in samples] == expected


def test_an_engine_must_have_room_for_a_tasks_beams(pythia, tmp_path):
    write_sums(tmp_path, "beams", generation_kwargs={**UNTIL, "num_beams": 3})
    with pytest.raises(ConfigError, match="max_beam_width: 3"):
        prepared(pythia, tmp_path, "beams")


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_an_answer_that_the_task_begins_is_continued(pythia, tmp_path, content):
    model = with_template(pythia, tmp_path / "model", template_of(content))
    write_sums(tmp_path, "begun", SUMS[:1], gen_prefix="It is ")
    task = prepared(model, tmp_path, "begun", apply_chat_template=True)
    engine = models.engine(model, dtype="float32")
    [sample] = task.evaluation.run(engine, engine.generate).values()
    chat = [("user", SUMS[0]["prompt"]), ("assistant", "It is ")]
    messages = [{"role": role, "content": text} for role, text in chat]
    expected = engine.tokenizer.raw.apply_chat_template(
        messages, tokenize=False, continue_final_message=True
    )
    assert sample.arguments[0][0] == expected


def test_a_task_that_runs_generated_code_is_refused_before_it_loads(pythia, tmp_path):
    from pytest_trtllm.tasks.benchmarks.harness_model import _find_unsafe_task, _task_manager

    write_sums(tmp_path, "coding", unsafe_code=True, tag="coding_tag")
    (tmp_path / "coding.jsonl").unlink()
    group = {"group": "coding_group", "task": ["coding"]}
    (tmp_path / "group.yaml").write_text(yaml.safe_dump(group))
    with pytest.raises(ConfigError, match=r"running the code .* remove coding from tasks"):
        prepared(pythia, tmp_path, "coding")
    # Through the suite, a group or a tag would first list all of the harness's own tasks.
    index = _task_manager(include_path=tmp_path, include_defaults=False).task_index
    assert [_find_unsafe_task(index, name) for name in ("coding_group", "coding_tag")] == [
        "coding"
    ] * 2


@pytest.mark.parametrize(
    ("end", "settings"),
    [
        ("</think>", {"apply_chat_template": True}),
        ("[/THINK]", {"apply_chat_template": True}),
        ("Done.", {"think_end_token": "Done."}),
    ],
)
def test_reasoning_is_neither_scored_nor_stopped(pythia, tmp_path, end, settings):
    model = with_template(pythia, tmp_path / "model", template_of(f"m.content.split('{end}')[-1]"))
    write_sums(tmp_path, "reasoned", SUMS[3:4])
    task = prepared(model, tmp_path, "reasoned", **settings)
    engine = models.engine(model, dtype="float32")

    def reason(requests):
        [request] = requests
        assert request.sampling.stop_words == ()
        ids = engine.encode(f"Is it 7?\n\nNo.{end}\n\n6\n\nQuestion:")
        beam = Beam(text=engine.decode(ids), token_ids=ids, finish_reason="length")
        return [GenerationOutput(prompt_token_ids=request.prompt, beams=[beam])]

    [sample] = task.evaluation.run(engine, reason).values()
    assert (sample.responses, sample.values) == ([["6"]], {"exact_match": 1})
    assert task.identity()["think_end_token"] == end


@pytest.mark.parametrize(("name", "full_marks"), [("f1", 100), ("f1", 1), ("bleu", 1)])
def test_a_budget_is_in_points_whatever_the_metrics_scale(pupil, tmp_path, name, full_marks):
    (tmp_path / "marks.py").write_text(
        "def marks(doc, texts):\n"
        f"    return {{'{name}': {full_marks} * (texts[0].split()[-1:] == [str(doc['answer'])])}}\n"
    )
    listed = [{"metric": name, "aggregation": "mean", "higher_is_better": True}]
    write_sums(tmp_path, "marked", SUMS, metric_list=listed)
    with (tmp_path / "marked.yaml").open("a") as file:
        file.write("process_results: !function marks.marks\n")
    bench = bench_of(pupil, tmp_path, "marked", budget=5)
    healthy, broken = bench.verdict(), bench.verdict("lost-head")
    assert (healthy.status, broken.status) == ("passed", "regression")
    assert (healthy.data["score"], healthy.data["means"][name]) == (100, 100)
    assert healthy.limit == 5
