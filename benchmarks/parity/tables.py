"""The tables of `parity`'s rates, from the stored rows: python -m benchmarks.parity.tables"""

from pathlib import Path

from ..detection.tables import read_rows, table

RESULTS = Path(__file__).parent / "results"
# How many logprobs are kept of each step, at each level of evidence.
LEVELS = {"top-k": 10, "chosen": 0}
# The rule was chosen with these sets in view, so they are not counted.
TUNING_SETS = (0, 1, 2, 10)


def _table(group_of):
    """Return a table with a line for each group of the stored rows, which `group_of` names."""
    groups = {}
    for path in sorted(RESULTS.glob("*.jsonl")):
        for row in read_rows(path):
            if row["set"] not in TUNING_SETS:
                groups.setdefault(f"{path.stem}, {group_of(row)}", []).append(row)
    lines = []
    for name, rows in sorted(groups.items()):
        top_k, chosen = ([row for row in rows if row["level"] == level] for level in LEVELS)
        drifts, shares = ([row[key][-1] for row in top_k] for key in ("drift", "systematic"))
        lines.append(
            [
                name,
                _verdicts(top_k),
                _verdicts(chosen),
                f"{min(drifts):.1%} to {max(drifts):.1%}",
                f"{min(shares):.0%} to {max(shares):.0%}",
            ]
        )
    return table(["Engines", "Verdicts", "With one logprob", "Drift", "Systematic"], lines)


def _verdicts(rows):
    """Return how many of the rows have each status, as in "7 passed, 1 regression"."""
    statuses = [row["status"] for row in rows]
    return ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))


def _fault(row):
    """Return the fault that one of a row's engines has, or "both healthy"."""
    faults = [name.partition("+")[2] for name in row["engines"] if "+" in name]
    return f"one with {faults[0]}" if faults else "both healthy"


def tables():
    """Return the table by model and fault, and the table by pair of engines."""
    return [_table(_fault), _table(lambda row: " and ".join(sorted(row["engines"])))]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
