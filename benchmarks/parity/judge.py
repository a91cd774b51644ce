"""Judge each two stored engines against each other: python -m benchmarks.parity.judge MODEL

Every run has the largest share of the false alarms that a check can have if both engines are
healthy, and that of a config of thirty tests if one has a fault. Each is judged on top-k logprobs,
and again on the chosen token's alone, as trtllm-serve gives them.
"""

import argparse
import gzip
import itertools
import json
from pathlib import Path

from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.llm import EngineInfo
from pytest_trtllm.core.precision import Precision
from pytest_trtllm.formats.model_config import read_shape
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.runner.checker import FALSE_ALARMS_PER_RUN
from pytest_trtllm.tasks.parity import judging
from pytest_trtllm.tasks.parity.measure import Choice, EngineRun, Trace
from pytest_trtllm.tasks.parity.twins import Twins

from .. import provenance
from ..detection.tables import read_rows
from ..setting import MODELS
from .store import OUTPUTS, model_folder
from .tables import LEVELS, RESULTS


def engine_run(name, record, top_k):
    """Parse a stored engine's run. With a `top_k` of 0, keep only the chosen tokens' logprobs."""

    def choice(token, step):
        """Return one stored step, with the logprobs that `top_k` leaves of it."""
        return Choice(token, {other: value for other, value in step if top_k or other == token})

    traces = [
        tuple(Trace([choice(*step) for step in steps], ends_early) for ends_early, steps in pair)
        for pair in record["traces"]
    ]
    info = EngineInfo(
        backend=name,
        device=record["device"],
        precision=Precision(**record["precision"]),
        features=("logprobs",),
        max_logprobs=top_k,
    )
    return EngineRun(name, info, traces)


def rows_of(folder, shape):
    """Yield a result row for each two engines of one set, unless both have a fault."""
    stored = json.loads((folder / "paths.json").read_text())
    pairs = [Twins(stage, name, Request("-"), ((), ()), path) for stage, name, path in stored]
    records = {
        path.name.removesuffix(".json.gz"): json.loads(gzip.decompress(path.read_bytes()))
        for path in sorted(folder.glob("*.json.gz"))
    }
    for level, top_k in LEVELS.items():
        runs = [engine_run(name, record, top_k) for name, record in records.items()]
        for engines in itertools.combinations(runs, 2):
            names = [engine.name for engine in engines]
            faults = sum("+" in name for name in names)
            if faults == 2:
                continue
            alpha = FALSE_ALARMS_PER_RUN / (40 if faults else 11)
            findings = judging.judge(judging.ParityRun(pairs, engines), shape, alpha)
            verdict = decide("parity", findings)
            distances = verdict.data["distances"].values()
            first, second = (records[name][provenance.KEY] for name in names)
            origin = first | {"versions": second["versions"] | first["versions"]}
            yield {
                "set": int(folder.name.removeprefix("set-")),
                "engines": names,
                "level": level,
                "status": verdict.status,
                "rules": sorted({finding["rule"] for finding in verdict.data["findings"]}),
                "drift": [round(stage["drift"], 4) for stage in distances],
                "systematic": [round(stage["systematic"], 2) for stage in distances],
                provenance.KEY: origin,
            }


def main():
    """Judge every stored set of one model, and store its rows in place of any earlier ones."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--outputs", type=Path, default=OUTPUTS)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    shape = read_shape(model_folder(options.model))
    sets = sorted(path.parent for path in (options.outputs / options.model).glob("*/paths.json"))
    rows = [row for folder in sets for row in rows_of(folder, shape)]
    options.results.mkdir(parents=True, exist_ok=True)
    path = options.results / f"{options.model}.jsonl"
    judged = {row["set"] for row in rows}
    earlier = [row for row in read_rows(path) if row["set"] not in judged] if path.exists() else []
    path.write_text("".join(json.dumps(row) + "\n" for row in (*earlier, *rows)))


if __name__ == "__main__":
    main()
