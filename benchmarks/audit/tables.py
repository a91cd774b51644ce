"""The audit's tables, from the stored rows: python -m benchmarks.audit.tables"""

from pathlib import Path

from pytest_trtllm.gates.intervals import proportion_lower_bound

from ..detection.tables import read_rows, table
from ..direction.tables import COUNTS_FROM

RESULTS = Path(__file__).parent / "results.jsonl"
# A rival's limit is the highest score of an engine's healthy runs, if it has this many.
_LEAST_HEALTHY_RUNS = 5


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


def _count(rows, holds):
    """Return for how many of the rows a condition holds, as in "3 of 5", or a dash for no rows."""
    return f"{sum(map(holds, rows))} of {len(rows)}" if rows else "-"


def _caught_by_rival(faulty, healthy, score):
    """Return how many faults have a higher `score` than every healthy run, or a dash."""
    if len(healthy) < _LEAST_HEALTHY_RUNS:
        return "-"
    limit = max(row[score] for row in healthy)
    return _count(faulty, lambda row: row[score] > limit)


def faults():
    """Return the table of how many seeded faults were caught, named and sized."""
    lines = []
    for name, rows in by_engine().items():
        seeded = [row for row in rows if "layer" in row["fault"]]
        counted = [row for row in seeded if row.get("in float32", 1) >= COUNTS_FROM]
        caught = [row for row in counted if row["status"] == "regression"]
        gains = [row for row in caught if row["fault"]["gain"] is not None]
        if counted:
            rivals = [_caught_by_rival(counted, _healthy(rows), score) for score in ("KL", "DiFR")]
            shares = _count(caught, _is_named), _count(gains, _interval_holds)
            lines.append([name, f"{len(caught)} of {len(counted)}", *shares, *rivals])
    headings = "Engine", "Caught", "Part named", "Size in interval", "Mean KL", "Token-DiFR"
    return table(headings, lines)


def alarms():
    """Return the table of the healthy runs, with an upper bound of the rate of false alarms."""
    groups = {name: _healthy(rows) for name, rows in by_engine().items() if _healthy(rows)}
    groups["All"] = [row for rows in groups.values() for row in rows]
    lines = []
    for name, rows in groups.items():
        passed = sum(row["status"] == "passed" for row in rows)
        bound = 1 - proportion_lower_bound(passed, len(rows), 0.05)
        highest = [max(row["estimated shares"][kind] for row in rows) for kind in (0, 1)]
        ratio = max(row["drift"] / row["floor"] for row in rows)
        figures = *(f"{share:.1%}" for share in highest), f"{ratio:.2f}"
        bound_text = f"{bound:.0%}" if name == "All" else "-"
        lines.append([name, f"{passed} of {len(rows)}", bound_text, *figures])
    headings = "Engine", "Passed", "95% bound of alarms", "Highest share: a gain", "Damage", "Drift"
    return table(headings, lines)


def tables():
    """Return all the Markdown tables of the audit."""
    return [faults(), alarms()]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
