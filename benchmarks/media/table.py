"""The table of verdicts, from the stored rows: python -m benchmarks.media.table"""

from ..detection.tables import read_rows, table
from .run import RESULTS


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
    lines = []
    for setting, rows in by_setting().items():
        healthy = [row for row in rows if not row["fault"]]
        faulty = [row for row in rows if row["fault"]]
        passed = sum(row["status"] == "passed" for row in healthy)
        missed = [f"`{row['fault']}`" for row in faulty if row["status"] != "regression"]
        counts = _out_of(passed, healthy), _out_of(len(faulty) - len(missed), faulty)
        lines.append([*setting, *counts, ", ".join(missed) or "-"])
    headings = "Model", "Engine", "Precision", "Suite", "Healthy passed", "Faults caught", "Missed"
    return table(headings, lines)


def _out_of(count, rows):
    """Return a count of some of the rows, as in "3 of 5", or a dash for no rows."""
    return f"{count} of {len(rows)}" if rows else "-"


if __name__ == "__main__":
    print(verdicts())
