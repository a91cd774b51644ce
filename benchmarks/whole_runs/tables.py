"""The tables of whole runs, from the stored rows: python -m benchmarks.whole_runs.tables"""

from ..detection.tables import read_rows, table
from .timing import RESULTS

# By part of the benchmark: its work in words, and the seconds that it should take at most.
TARGETS = {
    "warm-server": ("`drift` on a running server of a 135M model", 2.5),
    "sign-off": ("The first sign-off of its FP8 export on a server, with nothing recorded", 30),
    "drift": ("Making random 8B weights, and recording and checking `drift`", 30),
    "workloads": ("The same for `long` to 8,192, `ragged`, `reuse`, `pressure` and `sampler`", 100),
    "audit": ("The oracle's part of an `audit` at 8B, from its process's start", 20),
}
# The most that comparing an export's tensors should take, in times reading both checkpoints.
EXPORT_TARGET = 3
# By method of ours, how many times as long the quicker of the other methods should take.
LEAST_RATIOS = {"drift": 20, "drift and audit": 2}
METHODS = {
    "drift": "`drift`",
    "drift and audit": "`drift` and `audit`",
    "ROUGE": "TensorRT-LLM's ROUGE test: 512 articles",
    "GSM8K": "lm-eval's GSM8K: 1,319 problems",
}
_NOT_MEASURED = "not measured"


def _latest(rows, **keys):
    """Return the last of the rows that has these values, or None if none has."""
    return next((row for row in reversed(rows) if keys.items() <= row.items()), None)


def _met(is_met):
    """Return the word for a target that is met or missed."""
    return "met" if is_met else "**missed**"


def targets(rows):
    """Return the table of the runs that have a target."""
    lines = []
    for work, (words, target) in TARGETS.items():
        if row := _latest(rows, work=work):
            seconds = row.get("oracle in all") or row["seconds"]
            lines.append([words, f"{seconds:.1f} s", f"{target:g} s: {_met(seconds <= target)}"])
        else:
            lines.append([words, _NOT_MEASURED, f"{target:g} s"])
    for source in ("disk", "memory"):
        row = _latest(rows, work="export", device="cuda", **{"from": source})
        if not row:
            continue
        ratio = row["seconds"] / row["read seconds"]
        words = f"Comparing the FP8 export's tensors with the original's, from {source}"
        most = f"{EXPORT_TARGET * row['read seconds']:.2f} s"
        target = (
            f"{most} ({EXPORT_TARGET} times the time to read both): {_met(ratio <= EXPORT_TARGET)}"
        )
        lines.append([words, f"{row['seconds']:.2f} s", target])
    return table(("Work", "Time", "Target"), lines)


def verdicts(rows):
    """Return the table of each method's time to a verdict on one server."""
    seconds = {row["method"]: row["seconds"] for row in rows if row["work"] == "verdicts"}
    quicker = min(time for name, time in seconds.items() if name not in LEAST_RATIOS)
    lines = []
    for name, words in METHODS.items():
        if name not in seconds:
            lines.append([words, _NOT_MEASURED, "-"])
            continue
        target = "-"
        if name in LEAST_RATIOS:
            most = quicker / LEAST_RATIOS[name]
            target = f"{most:.1f} s: {_met(seconds[name] <= most)}"
        lines.append([words, f"{seconds[name]:.1f} s", target])
    return table(("Method", "Time", "Target"), lines)


def _cell(row):
    """Return a run's wall-clock seconds with its CPU seconds, or a dash if there is no run."""
    return f"{row['seconds']:.1f} ({row['cpu seconds']:.1f})" if row else "-"


def sizes(rows):
    """Return a table of the suites' runs and one of the commands', on each size of input."""
    suites, commands = [], []
    for name in sorted({row["name"] for row in rows}):
        if engine := _latest(rows, name=name).get("engine"):
            cells = [
                _cell(_latest(rows, name=name, size=size, entry=entry))
                for entry in ("pytest", "pytest-trtllm")
                for size in ("small", "large")
            ]
            suites.append([f"`{name}`", engine, *cells])
        else:
            cells = [_cell(_latest(rows, name=name, size=size)) for size in ("small", "large")]
            commands.append([f"`{name}`", *cells])
    headings = "Suite", "Engine", "First run: small", "Large", "Second run: small", "Large"
    return [table(headings, suites), table(("Command", "Small", "Large"), commands)]


def tables():
    """Return all the Markdown tables of whole runs."""
    rows = read_rows(RESULTS / "whole-runs.jsonl")
    return [targets(rows), verdicts(rows), *sizes(read_rows(RESULTS / "sizes.jsonl"))]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
