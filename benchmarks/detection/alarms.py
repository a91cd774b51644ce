"""False alarms of `short` on healthy engines: python -m benchmarks.detection.alarms

Each set is 24 other openings of CNN/DailyMail's sentences, with its own reference. It is run in
each precision, with the harmless changes in turn, at the largest false-alarm share that a check
can have. `python -m benchmarks.detection.tables` sums them up.
"""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

from pytest_trtllm import Drift
from pytest_trtllm.commands.fault_injection import ABSENT, embedded
from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.runner.checker import Checker
from pytest_trtllm.store.datasets import Datasets

from ..setting import arguments, cases_of, session_for
from .experiment import OWN_CHECKS, Turning, changed
from .harmless import HARMLESS, Harmless
from .tables import RESULTS

PROMPTS = 24
ONE_RANK = ("eager attention", "batches of 7", "reversed order", "paged cache")
CHANGES = (Harmless("none"), *(change for change in HARMLESS if change.name in ONE_RANK))


def openings(datasets):
    rows = datasets.rows(
        "cnn_dailymail", "test", ("article",), hub="abisee/cnn_dailymail", config="3.0.0"
    )
    draw = random.Random(0)
    sentences = [s.split() for row in rows[:600] for s in re.split(r"(?<=\.) ", row["article"])]
    found = sorted({" ".join(words[: draw.randint(5, 16)]) for words in sentences if words[16:]})
    draw.shuffle(found)
    return found


def main():
    parser = arguments(__doc__)
    parser.add_argument("--sets", type=int, nargs=2, default=(0, 100), metavar=("FROM", "TO"))
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="DIR")
    given = parser.parse_args()
    given.results.mkdir(parents=True, exist_ok=True)
    with session_for(given) as session:
        planter = Turning(Checker(session, 1 + OWN_CHECKS, "benchmark", "run it again"))
        prompts = openings(Datasets(session.settings, session.progress))
        tasks = {
            n: Drift(prompts[n * PROMPTS :][:PROMPTS], name=f"set-{n}") for n in range(*given.sets)
        }
        for turn, dtype in reversed(list(enumerate(DTYPES))):
            [plain] = cases_of(session, given, [("drift", {})], dtype=dtype)
            for task in tasks.values():
                session.expect(plain.spec, task)
            for number, task in tasks.items():
                case, change = replace(plain, task=task), CHANGES[(number + turn) % len(CHANGES)]
                planter.reverse = change.reverse
                trial = planter.trial(case, changed(embedded(case, None), change))
                if trial.status == ABSENT:
                    continue
                row = {"model": given.model, "dtype": dtype, "device": given.device, "set": number}
                row |= {"change": change.name, "status": trial.status, "tokens": trial.tokens}
                row |= {"summary": trial.summary}
                with (given.results / "alarms.jsonl").open("a") as file:
                    file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main()
