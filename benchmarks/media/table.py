"""The table of verdicts, from the stored rows: python -m benchmarks.media.table"""

from ..detection.tables import read_rows, table
from .run import RESULTS

_HEADINGS = "Model", "Engine", "Precision", "Suite", "Healthy passed", "Faults caught", "Not caught"


def by_setting():
    """Return the stored rows, grouped by the model, the engine, the precision and the suite."""
    groups = {}
    for path in sorted(RESULTS.glob("*.jsonl")):
        for row in read_rows(path):
            setting = row["model"], row["engine"], row["dtype"], f"`{row['suite']}`"
            groups.setdefault(setting, []).append(row)
    return dict(sorted(groups.items()))


def verdicts():
    """Return the table of how many healthy runs passed, and how many faults were caught."""
    groups = by_setting()
    lines = [[*setting, *_counts(rows), _misses(rows)] for setting, rows in groups.items()]
    all_rows = [row for rows in groups.values() for row in rows]
    return table(_HEADINGS, [*lines, ["All", "-", "-", "-", *_counts(all_rows), "-"]])


def _counts(rows):
    """Return the cells for the healthy runs that passed, and for the faulty ones that failed."""
    healthy = [row["status"] == "passed" for row in rows if not row["fault"]]
    faulty = [row["status"] == "regression" for row in rows if row["fault"]]
    return [f"{sum(runs)} of {len(runs)}" if runs else "-" for runs in (healthy, faulty)]


def _misses(rows):
    """Return the cell that names the faults whose verdict was not a regression."""
    names = [f"`{row['fault']}`" for row in rows if row["fault"] and row["status"] != "regression"]
    return ", ".join(names) or "-"


if __name__ == "__main__":
    print(verdicts())
