"""Time each suite and command on a small and a large input: python -m benchmarks.whole_runs.sizes

A suite runs twice. Its first run goes through pytest and records the reference, and its second goes
through `pytest-trtllm run`. Suites that a plain server can take run on the one at --url, if that is
given, and the others on the embedded engine. The prompts are cut from the datasets.

Some suites run only if --only names them. `export` needs --export, `parity` and `speculation` need
--other-url, and `embedding` and `rerank` need a --model of their kind.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from .rivals import write_gsm8k_task
from .timing import add_storing_arguments, store, timed, timed_run

# How many times the small input's samples, tokens or rows the large one has.
SCALES = {"small": 1, "large": 8}
EMBEDDED_ONLY = ("beams", "lora", "export")
ONLY_IF_NAMED = ("export", "parity", "speculation", "embedding", "rerank")
ONE_SIZE = ("reuse", "text", "chat", "aggregate")
COMMAND = ["-m", "pytest_trtllm.cli"]


def suite_settings(scale):
    """Return each suite's settings for an input of this scale."""
    prompts = {"prompts": "prompts.jsonl", "samples": "all"}
    samples = {"samples": 32 * scale}
    own_scores = {"select": {"dtype": "auto"}, "own_data": True}
    return {
        "drift": prompts,
        "audit": prompts,
        "similarity": prompts,
        "long": {"max_length": 256 * scale, "decode": 64 * scale},
        "ragged": {"max_length": 128 * scale},
        "reuse": {},
        "pressure": {"cache_tokens": 1024 * scale},
        "text": {},
        "sampler": {"draws": 48 * scale},
        "chat": {},
        "summarization": {"file": "articles.jsonl"},
        "cnn_dailymail": samples,
        "mmlu": samples,
        "gsm8k": {**samples, "max_new_tokens": 64},
        "passkey": {"samples": 8 * scale, "lines": 40},
        "json_schema": {"samples": 4 * scale, "max_new_tokens": 64},
        "perplexity": {"samples": 8 * scale},
        "custom": {"file": "prompts.jsonl", "max_new_tokens": 16},
        "lm_eval": {"tasks": ["gsm8k"], "include_path": "tasks", "max_new_tokens": 64, **samples},
        "aggregate": {"file": "cnn_dailymail.yaml", "model": "model", **own_scores},
        "beams": {"widths": [2], "searches": 6 * scale, "max_new_tokens": 12},
        "lora": {"variants": ["mixed"], **prompts},
        "export": {"samples": 4 * scale, "file": "text.txt"},
        "parity": prompts,
        "speculation": prompts,
        "embedding": prompts | {"prompts": "texts.jsonl"},
        "rerank": prompts | {"prompts": "pairs.jsonl"},
    }


def write_inputs(folder, datasets, count):
    """Write the files that the suites' settings name, each with `count` rows or articles."""

    def first_rows(dataset):
        """Return the first rows of a dataset's test split."""
        lines = (datasets / dataset / "test.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines[:count]]

    problems, articles = first_rows("gsm8k"), first_rows("cnn_dailymail")
    tables = {
        "prompts": [{"prompt": row["question"], "answer": row["answer"]} for row in problems],
        "texts": [{"text": row["question"]} for row in problems],
        "pairs": [{"query": row["question"], "document": row["answer"]} for row in problems],
        "articles": articles,
    }
    (folder / "tasks").mkdir(parents=True)
    for name, rows in tables.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "text.txt").write_text("\n".join(row["article"] for row in articles))
    (folder / "cnn_dailymail.yaml").write_text("model: [{accuracy: 10}]")


def engine_of(options, suite):
    """Return the keys of a config's row that say what a suite runs on."""
    if suite == "speculation":
        return {"url": options.other_url}
    if options.url and suite not in EMBEDDED_ONLY:
        return {"url": options.url}
    checkpoint = {"checkpoint": options.export} if suite == "export" else {}
    return {"backend": "transformers", **checkpoint}


def suite_rows(options, suite, scale, folder):
    """Yield the timings of a suite's first and second run."""
    settings = suite_settings(scale)[suite]
    if scale > 1 and suite in ONE_SIZE:
        return
    write_inputs(folder, options.datasets, 24 * scale)
    flags = ["--trtllm-record", f"--trtllm-datasets={options.datasets}"]
    if suite == "parity":
        flags.append(f"--trtllm-against={options.other_url}")
    if suite == "lm_eval":
        write_gsm8k_task(options.datasets, folder / "tasks")
    row = {"model": options.model, "dtype": options.dtype, "suites": [{suite: settings}]}
    row |= engine_of(options, suite)
    engine = "server" if "url" in row else "embedded"
    for entry in ("pytest", "pytest-trtllm"):
        yield {"engine": engine, "entry": entry, **timed_run(folder, row, *flags, entry=entry)}


def command_rows(options, scale, folder):
    """Yield the timings of the commands, after a run of `drift` has left them something to read.

    Those that load no model get 25 rows or reports for each unit of the scale.
    """
    write_inputs(folder, options.datasets, 24 * scale)
    row = {"model": str(options.model), "dtype": options.dtype, "backend": "transformers"}
    row |= {"suites": [{"drift": suite_settings(scale)["drift"]}]}
    timed_run(folder, row | {"options": {"fault": "lost-head"}}, "--trtllm-record")
    rows = [row | {"max_batch_size": size + 1} for size in range(25 * scale)]
    (folder / "many.yaml").write_text(json.dumps({"models": rows}))
    (folder / "healthy.yaml").write_text(json.dumps({"models": [row]}))
    for number in range(len(rows)):
        shutil.copytree(folder / "report", folder / "history" / str(number))
    places = ["--trtllm-cache=cache", "--trtllm-references=references"]
    commands = {
        "doctor": places,
        "cache": places[:1],
        "references": places,
        "matrix": ["--bundled", "--trtllm-config=many.yaml", "--max-jobs=16"],
        "report": ["report", "--output=merged"],
        "compare": ["history", "--output=compared"],
        "locate": ["report", "--trtllm-config=row.yaml", *places],
        "bisect": ["--trtllm-config=row.yaml", *places],
        "selfcheck": ["--trtllm-config=healthy.yaml", "--faults=lost-head", *places],
    }
    for name, arguments in commands.items():
        # Several of them end with status 1 because the run that they read has a regression.
        timing = timed([*COMMAND, name, *arguments], folder, (0, 1))
        figures = {"seconds": timing.seconds, "cpu seconds": timing.cpu_seconds}
        yield {"name": f"pytest-trtllm {name}", "status": timing.status, **figures}


def main():
    """Time the named suites, or all and the commands, and store each row as it is measured."""
    names = [*suite_settings(1), "commands"]
    parser = argparse.ArgumentParser(description=__doc__)
    usual_names = [name for name in names if name not in ONLY_IF_NAMED]
    parser.add_argument("--only", nargs="+", choices=names, default=usual_names)
    for name in ("model", "datasets"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--url", help="a running server of the model")
    parser.add_argument("--other-url", help="a second one, which decodes speculatively")
    parser.add_argument("--export", type=lambda text: Path(text).absolute())
    add_storing_arguments(parser, "sizes.jsonl")
    options = parser.parse_args()
    for name in options.only:
        for size, scale in SCALES.items():
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch, "project")
                if name == "commands":
                    rows = command_rows(options, scale, folder)
                else:
                    rows = suite_rows(options, name, scale, folder)
                for figures in rows:
                    row = {"name": name, "size": size, "model": options.model.name, **figures}
                    store(options, row)


if __name__ == "__main__":
    main()
