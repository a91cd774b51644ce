"""Our MMLU against lm-evaluation-harness, item by item, on one model in float32.

    pip install lm-eval
    python -m benchmarks.mmlu_agreement --datasets DIR [--model M] [--samples N] [--subjects A B]

DIR holds mmlu/ in the original CSV layout. The harness builds its own prompts, and runs twice: told
to follow our protocol, where every item must agree, and with its own, which ranks the four letters.
"""

from __future__ import annotations

import argparse
import io
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import lm_eval
import yaml
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM

from pytest_trtllm.core.settings import Settings
from pytest_trtllm.formats.mmlu import LETTERS, read_questions
from pytest_trtllm.store.datasets import Datasets
from pytest_trtllm.tasks.benchmarks.mmlu import Mmlu
from tests.support import models

HARNESS_TASKS = Path(lm_eval.__file__).parent / "tasks" / "mmlu" / "default"


def harness_config(subject: str, ids: list[str], datasets: Path, scratch: Path) -> dict:
    """The harness's own task for a subject, on these local items."""
    files = {}
    for split in ("dev", "test"):
        questions = read_questions(datasets / "mmlu" / split / f"{subject}_{split}.csv")
        rows = [
            {
                "id": f"{subject}/{n}",
                "question": q.text,
                "choices": q.choices,
                "answer": LETTERS.index(q.letter),
            }
            for n, q in enumerate(questions)
        ]
        path = scratch / f"{subject}_{split}.json"
        path.write_text(json.dumps([row for row in rows if split == "dev" or row["id"] in ids]))
        files[split] = str(path)
    template = yaml.safe_load((HARNESS_TASKS / "_default_template_yaml").read_text())
    own = yaml.safe_load((HARNESS_TASKS / f"mmlu_{subject}.yaml").read_text())
    return template | {
        "task": subject,
        "description": own["description"],
        "num_fewshot": 5,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(scratch)},
    }


def as_ours(config: dict) -> dict:
    """These are all the differences between the two protocols."""
    letter = [{"function": "regex", "regex_pattern": r"^\s*([A-D])"}, {"function": "take_first"}]
    return config | {
        "description": config["description"].replace("about ", "about  "),
        "doc_to_text": config["doc_to_text"].replace(".strip()", ""),
        "output_type": "generate_until",
        "doc_to_choice": None,
        "doc_to_target": "{{['A', 'B', 'C', 'D'][answer]}}",
        "generation_kwargs": {"max_gen_toks": 2, "do_sample": False, "until": ["<never>"]},
        "filter_list": [{"name": "letter", "filter": letter}],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }


def evaluate(model: HFLM, configs: list[dict]) -> dict[str, dict]:
    tasks = [ConfigurableTask(config=config) for config in configs]
    samples = lm_eval.simple_evaluate(model, tasks=tasks, bootstrap_iters=0)["samples"]
    return {sample["doc"]["id"]: sample for each in samples.values() for sample in each}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=Path, required=True)
    parser.add_argument("--model", default=models.SMOLLM, choices=[models.SMOLLM, models.PYTHIA])
    parser.add_argument("--samples", type=int, default=60)
    parser.add_argument("--subjects", nargs="*", default=[])
    arguments = parser.parse_args()
    folder = models.folder(arguments.model)
    datasets = Datasets(Settings(datasets=arguments.datasets), io.StringIO())
    task = Mmlu(arguments.samples, subjects=arguments.subjects)
    deployment = models.deployment(folder)
    task = task.bind(SimpleNamespace(deployment=deployment, datasets=datasets, progress=None))
    engine = models.engine(folder, dtype="float32", max_batch_size=1)
    outputs = engine.generate([item.request for item in task.items])

    ids = [item.id for item in task.items]
    harness = HFLM(str(folder), dtype="float32", device="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        subjects = sorted({name.partition("/")[0] for name in ids})
        configs = [harness_config(s, ids, arguments.datasets, Path(scratch)) for s in subjects]
        alike = evaluate(harness, [as_ours(config) for config in configs])
        ranked = evaluate(harness, configs)

    counts = dict.fromkeys(("ours", "alike", "ranked", "prompts", "texts", "marks", "same"), 0)
    for item, output in zip(task.items, outputs, strict=True):
        right, one, other = task.score(item, output)[0] == 100, alike[item.id], ranked[item.id]
        best = max(zip(other["filtered_resps"], LETTERS, strict=True))[1]
        counts["ours"] += right
        counts["alike"] += int(one["exact_match"])
        counts["ranked"] += int(other["acc"])
        counts["prompts"] += one["arguments"][0][0] == item.request.prompt
        counts["texts"] += one["resps"][0][0].strip() == output.text.strip()
        counts["marks"] += bool(one["exact_match"]) == right
        counts["same"] += bool(other["acc"]) == right
        if not output.text.strip().startswith(best):
            print(
                f"{item.id}: we read {output.text!r}, it ranks {best} first; {item.target} is right"
            )
    print(
        "{model}, {total} items, lm-eval {release}\n"
        "ours: {ours} right\n"
        "the harness with our protocol: {alike} right; the same prompt on {prompts}, the same "
        "text on {texts}, the same mark on {marks}\n"
        "the harness with its own: {ranked} right; the same mark on {same}".format(
            model=arguments.model, total=len(ids), release=version("lm_eval"), **counts
        )
    )
    return int(min(counts["prompts"], counts["texts"], counts["marks"]) < len(ids))


if __name__ == "__main__":
    sys.exit(main())
