"""The tables of the benchmarks, from the stored rows: python -m benchmarks.direction.tables"""

from collections import Counter

from pytest_trtllm.gates.intervals import proportion_lower_bound

from ..detection.tables import read_rows, table
from .faults import PROBE_OF
from .rig import RESULTS

# Of the floor. A fault that moves a float32 run less than this does not count.
COUNTS_FROM = 0.2


def groups(kind, *keys):
    """Return the stored rows of one kind, grouped by model, dtype, device and these keys."""
    grouped = {}
    for row in (row for path in sorted((RESULTS / kind).iterdir()) for row in read_rows(path)):
        device = row["device"].replace("cuda", "gpu").upper()
        words = (row["model"], row["dtype"], device, *(row[key] for key in keys))
        grouped.setdefault(", ".join(words), []).append(row)
    return dict(sorted(grouped.items(), key=lambda pair: ("random" in pair[0], pair[0].lower())))


def _faults(rows):
    """Return the rows other than the healthy engine's."""
    return [row for row in rows if row["name"] != "healthy"]


def _counts(row):
    """Return whether a row's fault is large enough to count, by its drift in float32."""
    return row.get("in float32", 1) >= COUNTS_FROM


def _share(rows, key="status"):
    """Return how many of the rows have a regression under `key`, as in "3 of 5"."""
    return f"{sum(row[key] == 'regression' for row in rows)} of {len(rows)}"


def caught():
    """Return the table of how many faults were caught and named, for each model."""
    lines = []
    for name, rows in groups("faults").items():
        counted = list(filter(_counts, _faults(rows)))
        kinds = ([r for r in counted if (r["name"] in PROBE_OF) == has] for has in (True, False))
        named = [row for row in rows if row["named"]]
        right = sum(row["named"] == PROBE_OF.get(row["name"]) for row in named)
        shares = [_share(counted), *map(_share, kinds), _share(counted, "by size")]
        lines.append([name, *shares, f"{right} of {len(named)}"])
    headings = ["Model", "Caught", "Kinds with a probe", "Other kinds", "By size alone"]
    return table([*headings, "Named rightly"], lines)


def missed():
    """Return the table of the faults that were missed or are too small to count."""

    def listed(rows):
        """Return the names and drift ratios of these rows as one cell, or "-" for none."""
        return ", ".join(f"`{row['name']}` {row['ratio']:.2f}x" for row in rows) or "-"

    lines = []
    for name, rows in groups("faults").items():
        lost = [row for row in _faults(rows) if _counts(row) and row["status"] != "regression"]
        small = [f"`{r['name']}` ({r['status']})" for r in _faults(rows) if not _counts(r)]
        lines.append([name, listed(lost), ", ".join(small) or "-"])
    return table(["Model", "Missed, with its drift over the floor", "Too small to count"], lines)


def smallest():
    """Return the table of the smallest errors that would fail, for each model."""
    healthy = {
        name: next(r for r in rows if "seen" in r) for name, rows in groups("faults").items()
    }
    lines = [[name, row["seen"][0].partition(": ")[2]] for name, row in healthy.items()]
    return table(["Model", "The smallest errors that fail"], lines)


def named():
    """Return the table of how often a seeded fault got its name and an interval that holds."""
    lines = []
    for name, rows in groups("naming").items():
        failed = [row for row in rows if row["status"] == "regression"]
        known = [row for row in failed if row["planted"] != "unknown"]
        sized = [row["holds"] for row in known if "holds" in row]
        right = (
            f"{sum(row[key] == row['planted'] for row in known)} of {len(known)}"
            for key in ("named", "by signature")
        )
        wrong = sum(row["named"] not in (None, row["planted"]) for row in failed)
        counts = f"{sum(sized)} of {len(sized)}", f"{wrong} of {len(failed)}"
        lines.append([name, f"{len(failed)} of {len(rows)}", *right, *counts])
    headings = ["Model", "Caught", "Named rightly", "Without the search", "Interval holds"]
    return table([*headings, "Wrong names"], lines)


def alarms():
    """Return the table of false alarms for each engine, with their upper confidence bound."""
    by_engine = groups("alarms", "engine")
    trained = [row for name, rows in by_engine.items() if "random" not in name for row in rows]
    lines = []
    for name, rows in {**by_engine, "All trained models": trained}.items():
        counts = Counter(row["status"] for row in rows)
        judged = counts["passed"] + counts["regression"]
        bound = (
            f"{1 - proportion_lower_bound(counts['passed'], judged, 0.05):.2%}"
            if judged >= 30
            else "-"
        )
        highest = max(row["ratio"] for row in rows)
        lines.append([name, len(rows), len(rows) - judged, counts["regression"], bound, highest])
    headings = ["Engine", "Runs", "No verdict", "False alarms", "95% upper bound", "Highest drift"]
    return table(headings, lines)


def tables():
    """Return all the Markdown tables of the direction benchmarks."""
    return [caught(), missed(), smallest(), named(), alarms()]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
