"""Each workload's limit beside a healthy engine's drift, on fresh prompts.

    python -m benchmarks.workloads --server NAME=URL [--server ...] [--seeds 0 5] [--device cuda]

Every seed cuts the prompts from another part of the filler text, and has its own references. Only
`long-decode` keeps one, as its reference has just a rate of drift. Each check gets the largest
share of the false-alarm budget that a check can have. The URL `embedded` stands for our own engine.

References and the engines' outputs are kept in `--outputs`. With the same flags, a second run
judges them again and needs neither oracle nor server.
"""

import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from pytest_trtllm.backends.openai.backend import OpenAIBackend
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.core.settings import default_cache
from pytest_trtllm.core.statistics.drift import DriftStages
from pytest_trtllm.runner.checker import FALSE_ALARMS_PER_RUN
from pytest_trtllm.runner.flow import CheckRun
from pytest_trtllm.tasks import filler
from pytest_trtllm.tasks.task import JudgeInputs
from pytest_trtllm.tasks.workloads.long import DECODE, MAX_LENGTH, Long
from pytest_trtllm.tasks.workloads.pressure import Pressure
from pytest_trtllm.tasks.workloads.ragged import Ragged
from pytest_trtllm.tasks.workloads.reuse import Reuse
from pytest_trtllm.tasks.workloads.unbroken import UnbrokenDecode
from tests.support import models
from tests.support.bench import Bench

from .detection.tables import read_rows, table
from .direction.rig import folder_of, kept
from .provenance import made_with
from .setting import arguments

RESULTS = Path(__file__).parent / "results" / "workloads.jsonl"
WORKLOADS = {
    "long-decode": partial(UnbrokenDecode, DECODE, MAX_LENGTH),
    "ragged": Ragged,
    "reuse": Reuse,
    "pressure": Pressure,
    "long": partial(Long, 1024),
}
ALPHA = FALSE_ALARMS_PER_RUN / 11
# Each seed's filler text begins this many words further on.
WORDS_PER_SEED = 97


def with_text_of(seed):
    """Return a context in which prompts are cut from this seed's rotation of the filler text."""
    words = filler.filler_text().split(" ")
    start = seed * WORDS_PER_SEED % len(words)
    return mock.patch.object(
        filler, "filler_text", return_value=" ".join(words[start:] + words[:start])
    )


def run_name(options, *parts):
    """Return the name under which a reference or an engine's outputs are kept."""
    return "-".join(map(str, (options.model, options.dtype, options.kv_cache_dtype, *parts)))


def bench_of(options, workload, seed):
    """Return the workload on the model, with a reference for this seed's prompts."""

    def record():
        """Record the workload's reference on the oracle."""
        task, fields = WORKLOADS[workload](), {"dtypes": [options.dtype], "device": options.device}
        folder = folder_of(options.model)
        if options.kv_cache_dtype:
            # With a checkpoint, a bench has the oracle that simulates the cache's rounding.
            fields |= {"checkpoint": str(folder), "kv_cache_dtype": options.kv_cache_dtype}
        with with_text_of(seed):
            return Bench(folder, task, **fields)

    if workload != "long-decode" or seed == 0:
        return kept(run_name(options, workload, seed), record, options.outputs)
    return bench_of(options, workload, 0)


def measure(options, bench, url, seed):
    """Run a bench's workload on the engine at `url`.

    Return the reference's facts, the measurements, and what those were made with.
    """
    precision = {"dtype": options.dtype, "kv_cache_dtype": options.kv_cache_dtype}
    if url == "embedded":
        llm = bench.engine(**precision)
    else:
        fields = {"backend": "openai", "url": url, **precision}
        llm = OpenAIBackend(models.deployment(folder_of(options.model), **fields))
    with closing(llm), with_text_of(seed):
        facts = {**bench.reference.facts, "filler": thaw(filler.Filler.of(llm))}
        bench.reference = replace(bench.reference, facts=facts)
        return facts, bench.examine(llm).measured, made_with(**llm.info.versions)


def row_of(options, engine, url, workload, seed):
    """Return the verdict on one engine and seed, with each stage's drift, margin and limit."""
    bench = bench_of(options, workload, seed)
    name = run_name(options, workload, seed, engine)
    run = partial(measure, options, bench, url, seed)
    facts, measured, origin = kept(name, run, options.outputs)
    inputs = JudgeInputs(replace(bench.reference, facts=facts), None, ALPHA)
    verdict = CheckRun(bench.task, measured, inputs).verdict()
    record = DriftStages.find(verdict.data)
    stages = {
        stage: rounded(stats.measured, stats.margin, stats.limit)
        for stage, stats in (record.stages if record else {}).items()
    }
    return {
        "engine": engine,
        "model": options.model,
        "dtype": options.dtype,
        "workload": workload,
        "seed": seed,
        "status": verdict.status,
        "rules": [finding["rule"] for finding in verdict.data["findings"]],
        **rounded(verdict.measured, verdict.data.get("margin"), verdict.limit),
        "stages": stages,
        **origin,
    }


def rounded(*figures):
    """Return a drift, a margin and a limit, all in floors, by name and to three decimals."""
    values = (None if figure is None else round(figure, 3) for figure in figures)
    return dict(zip(("drift", "margin", "limit"), values, strict=True))


def store(path, row):
    """Add a row to the results, in place of an earlier one for the same run."""
    keys = "engine", "model", "dtype", "workload", "seed"
    by_run = {tuple(stored[key] for key in keys): stored for stored in (*read_rows(path), row)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(by_run[run]) + "\n" for run in sorted(by_run)))


def limits(path=RESULTS):
    """Return the table of each engine's and workload's passes, drifts and limits."""
    groups, lines = {}, []
    for row in read_rows(path):
        groups.setdefault((row["engine"], f"`{row['workload']}`"), []).append(row)
    for names, rows in groups.items():
        judged = [row for row in rows if row["limit"] is not None]
        passed = sum(row["status"] == "passed" for row in rows)
        on_target = sum(row["limit"] <= max(2 * row["drift"], 0.5) for row in judged)
        spans = [span([row[key] for row in judged]) for key in ("drift", "limit")]
        lines.append([*names, f"{passed} of {len(rows)}", *spans, f"{on_target} of {len(judged)}"])
    return table(("Engine", "Workload", "Passed", "Drift", "Limit", "Limit within the aim"), lines)


def span(values):
    """Return the range of some ratios as text, or a dash if there are none."""
    if not values:
        return "-"
    return " to ".join(dict.fromkeys(f"{value:.2f}" for value in (min(values), max(values))))


def main():
    """Run each workload on each server and seed, store a row for each, and print the table."""
    parser = arguments(__doc__, "SmolLM2-135M")
    parser.add_argument("--server", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--kv-cache-dtype", choices=["fp8"], help="as the servers were started")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 5), metavar=("FROM", "TO"))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--outputs", type=Path, default=default_cache() / "benchmarks" / "workloads"
    )
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    for seed in range(*options.seeds):
        for workload in options.workloads:
            for server in options.server:
                engine, _, url = server.partition("=")
                row = row_of(options, engine, url, workload, seed)
                store(options.results, row)
                print(*row.values(), flush=True)
    print(limits(options.results))


if __name__ == "__main__":
    main()
