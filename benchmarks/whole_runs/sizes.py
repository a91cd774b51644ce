"""Time each suite and command on a small and a large input: python -m benchmarks.whole_runs.sizes

A suite runs twice. Its first run goes through pytest and records the reference, and its second goes
through `pytest-trtllm run`. Suites that a plain server can take run on the one at --url, if that is
given, and the others on the embedded engine. The prompts are cut from the datasets.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from ..provenance import append_row
from .timing import RESULTS, timed, timed_run

# How many times the small input's samples, tokens or rows the large one has.
SCALES = {"small": 1, "large": 8}
EMBEDDED_ONLY = ("beams", "lora")
COMMAND = ["-m", "pytest_trtllm.cli"]


def suite_settings(scale):
    """Return each suite's settings for an input of this scale. Some suites have only one size."""
    prompts = {"prompts": "prompts.jsonl", "samples": "all"}
    samples = {"samples": 32 * scale}
    return {
        "drift": prompts,
        "audit": prompts,
        "similarity": prompts,
        "long": {"max_length": 1024 * scale, "decode": 64 * scale},
        "ragged": {"max_length": 256 * scale},
        "reuse": {},
        "pressure": {"cache_tokens": 1024 * scale},
        "text": {},
        "sampler": {"draws": 48 * scale},
        "chat": {},
        "cnn_dailymail": samples,
        "mmlu": samples,
        "gsm8k": {**samples, "max_new_tokens": 64},
        "passkey": {"samples": 8 * scale, "lines": 40},
        "json_schema": {"samples": 4 * scale, "max_new_tokens": 64},
        "perplexity": {"samples": 8 * scale},
        "custom": {"file": "prompts.jsonl", "max_new_tokens": 16},
        "beams": {"widths": [2], "searches": 6 * scale, "max_new_tokens": 12},
        "lora": {"variants": ["mixed"], **prompts},
    }


def write_prompts(folder, datasets, count):
    """Write so many of GSM8K's questions, with their answers, into the folder's prompts.jsonl."""
    lines = (datasets / "gsm8k" / "test.jsonl").read_text().splitlines()[:count]
    rows = [{"prompt": row["question"], "answer": row["answer"]} for row in map(json.loads, lines)]
    folder.mkdir(parents=True)
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def suite_rows(options, suite, scale, folder):
    """Yield the timings of a suite's first and second run."""
    settings = suite_settings(scale)[suite]
    if scale > 1 and not settings:
        return
    write_prompts(folder, options.datasets, 24 * scale)
    row = {"model": options.model, "dtype": "bfloat16", "suites": [{suite: settings}]}
    is_served = options.url and suite not in EMBEDDED_ONLY
    row |= {"url": options.url} if is_served else {"backend": "transformers"}
    engine = "server" if is_served else "embedded"
    for entry in ("pytest", "pytest-trtllm"):
        flags = "--trtllm-record", f"--trtllm-datasets={options.datasets}"
        yield {"engine": engine, "entry": entry, **timed_run(folder, row, *flags, entry=entry)}


def command_rows(options, scale, folder):
    """Yield the timings of the commands, after a run of `drift` has left them something to read.

    Those that load no model get 25 rows or reports for each unit of the scale.
    """
    write_prompts(folder, options.datasets, 24 * scale)
    row = {"model": str(options.model), "dtype": "bfloat16", "backend": "transformers"}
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
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    for name in ("model", "datasets"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--url", help="a running server of the model")
    parser.add_argument("--results", type=Path, default=RESULTS / "sizes.jsonl")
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
                    append_row(options.results, row)
                    print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
