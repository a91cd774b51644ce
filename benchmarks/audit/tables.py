"""The audit's tables, from the stored rows: python -m benchmarks.audit.tables"""

import math
from pathlib import Path
from statistics import median

import numpy as np

from pytest_trtllm.gates.intervals import proportion_lower_bound

from ..detection.tables import read_rows, table
from ..direction.tables import COUNTS_FROM

RESULTS = Path(__file__).parent / "results.jsonl"


def by_engine():
    """Return the stored rows, grouped by the engine and its configuration."""
    groups = {}
    for row in read_rows(RESULTS):
        groups.setdefault(f"{row['engine']}, {row['name']}", []).append(row)
    return groups


def _healthy(rows):
    """Return the rows of the runs without a fault."""
    return [row for row in rows if row["fault"]["kind"] == "healthy"]


def _is_named(row):
    """Return whether the verdict names the planted part, alone or beside its equivalent."""
    fault = row["fault"]
    if row.get("rules") != ["wrong-part"]:
        return False
    suspect = row["suspects"][0]
    is_part = bool({fault["name"], fault["other"]} & set(suspect["names"]))
    return is_part and suspect["place"] == f"layer {fault['layer']}"


def _interval_holds(row):
    """Return whether the verdict names the planted gain's part, with its size in the interval."""
    if not _is_named(row):
        return False
    suspect = row["suspects"][0]
    return abs(1 + suspect["size"] - row["fault"]["gain"]) <= suspect["margin"]


def _counted(rows):
    """Return the rows of the faults that are large enough to count. In an export, all are."""
    seeded = [row for row in rows if "layer" in row["fault"]]
    return [row for row in seeded if row.get("in float32", COUNTS_FROM) >= COUNTS_FROM]


def _tallies(rows):
    """Return, for each column of the table of faults, an engine's successes and attempts.

    A rival method's limit is the highest score of the engine's healthy runs.
    """
    counted, healthy = _counted(rows), _healthy(rows)
    caught = [row for row in counted if row["status"] == "regression"]
    gains = [row for row in caught if row["fault"]["gain"] is not None]
    tallies = [
        (len(caught), len(counted)),
        (sum(map(_is_named, caught)), len(caught)),
        (sum(map(_interval_holds, gains)), len(gains)),
    ]
    for score in ("KL", "DiFR"):
        limit = max(row[score] for row in healthy)
        tallies.append((sum(row.get(score, math.inf) > limit for row in counted), len(counted)))
    return tallies


def faults():
    """Return the table of how many seeded faults were caught, named and sized."""
    tallies = {name: _tallies(rows) for name, rows in by_engine().items() if _counted(rows)}
    tallies["All"] = np.sum(list(tallies.values()), axis=0)
    lines = [
        [name, *(f"{successes} of {attempts}" for successes, attempts in columns)]
        for name, columns in tallies.items()
    ]
    headings = "Engine", "Caught", "Part named", "Size in interval", "Mean KL", "Token-DiFR"
    return table(headings, lines)


def alarms():
    """Return the table of the healthy runs, with an upper bound of the rate of false alarms."""
    lines = []
    for name, rows in by_engine().items():
        healthy = _healthy(rows)
        passed = sum(row["status"] == "passed" for row in healthy)
        ratio = max(row["drift"] / row["floor"] for row in healthy)
        visible = median(row["visible"]["matrix"] for row in healthy)
        lines.append([name, f"{passed} of {len(healthy)}", f"{ratio:.2f}", f"{visible:.1%}"])
    statuses = [row["status"] for row in _healthy(read_rows(RESULTS))]
    passed = statuses.count("passed")
    bound = 1 - proportion_lower_bound(passed, len(statuses), 0.05)
    total = f"{passed} of {len(statuses)} (false alarms under {bound:.2%}, with 95% confidence)"
    lines.append(["All", total, "", ""])
    return table(("Engine", "Passed", "Highest drift", "Smallest visible scale error"), lines)


def tables():
    """Return all the Markdown tables of the audit."""
    return [faults(), alarms()]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
