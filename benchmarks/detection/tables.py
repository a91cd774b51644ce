"""The tables of the benchmarks, from the stored rows: python -m benchmarks.detection.tables"""

import json
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from pytest_trtllm.commands.faults import FAULTS

RESULTS = Path(__file__).parent / "results"
METHODS = ("ours", "exact text", "difflib 0.8", "top 5", "ROUGE")
_NAN = "the logprobs are NaN or infinite"


def read_rows(path):
    """Return the rows of a JSON Lines file, or none if it does not exist."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@dataclass(frozen=True)
class Setting:
    """The rows of one model, precision and device."""

    name: str
    rows: list

    def of(self, kind):
        """Return each method's outcome by case name, for the kind "fault" or "harmless".

        The healthy run counts as harmless. A kernel that really gives NaN does not.
        """
        return {
            row["name"]: row["methods"]
            for row in self.rows
            if (row["kind"] == "fault") == (kind == "fault")
            and "methods" in row
            and not (kind == "harmless" and row["methods"]["ours"]["trials"][0][4] == _NAN)
        }

    def tried(self, kind, method):
        """Return the names of the cases of this kind on which a method was run."""
        return [name for name, outcomes in self.of(kind).items() if method in outcomes]

    def alarms(self, kind, method):
        """Return the names of the cases of this kind on which a method raised an alarm."""
        outcomes = self.of(kind)
        return [name for name in self.tried(kind, method) if outcomes[name][method]["alarm"]]

    @property
    def methods(self):
        """The methods that were run on some fault."""
        return [method for method in METHODS if self.tried("fault", method)]

    @property
    def healthy(self):
        """Each method's outcome on the healthy engine."""
        return self.of("harmless")["healthy"]


def _with_rouge(rows, rouge_rows):
    """Return the rows, each with the outcome of the ROUGE test on the same engine, if it ran."""
    engine_of = itemgetter("model", "dtype", "name")
    rouge = {engine_of(row): row.get("methods", {}) for row in rouge_rows}
    return [
        {**row, "methods": row["methods"] | rouge.get(engine_of(row), {})}
        if "methods" in row
        else row
        for row in rows
    ]


def settings(folder=RESULTS):
    """Return the stored rows, grouped by model, precision and device."""
    # The ROUGE test is very slow on a CPU, so its outcome on either device serves for both.
    rouge_rows = [row for path in sorted(folder.glob("*-rouge.jsonl")) for row in read_rows(path)]
    rows_by_name = {}
    for device, word in (("cpu", "CPU"), ("cuda", "GPU")):
        rows = _with_rouge(read_rows(folder / f"{device}.jsonl"), rouge_rows)
        for row in sorted(rows, key=lambda r: ("random" in r["model"], r["model"].lower())):
            rows_by_name.setdefault(f"{row['model']}, {row['dtype']}, {word}", []).append(row)
    return [Setting(name, rows) for name, rows in rows_by_name.items()]


def table(headings, rows):
    """Return a Markdown table with these headings and rows."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def detection(setting):
    """Return the table of each method's caught faults, false alarms and cost in one setting."""
    rows = []
    for method in setting.methods:
        shares = (
            f"{len(setting.alarms(kind, method))} of {len(setting.tried(kind, method))}"
            for kind in ("fault", "harmless")
        )
        rows.append([method, *shares, f"{setting.healthy[method]['tokens']:,}"])
    return table([setting.name, "Faults caught", "False alarms", "Tokens for a pass"], rows)


def misses(all_settings):
    """Return the table of the faults that our suites miss.

    A star marks one that another method caught with no false alarm in that setting.
    """
    rows = []
    for setting in all_settings:
        quiet = [m for m in setting.methods[1:] if not setting.alarms("harmless", m)]
        caught_by_others = {name for method in quiet for name in setting.alarms("fault", method)}
        missed = [
            name for name in setting.of("fault") if name not in setting.alarms("fault", "ours")
        ]
        names = [f"`{name}`\\*" if name in caught_by_others else f"`{name}`" for name in missed]
        if names:
            rows.append([setting.name, ", ".join(names)])
    return table(["Model", "We miss"], rows)


def catalogue():
    """Return the table of all planted faults, by area."""
    areas = {}
    for fault in FAULTS:
        areas.setdefault(fault.area, []).append(f"`{fault.name}`")
    return table(["Area", "Faults"], [[area, ", ".join(names)] for area, names in areas.items()])


def tables(folder=RESULTS):
    """Return all the Markdown tables of the detection benchmark."""
    stored = settings(folder)
    return [*map(detection, stored), misses(stored), catalogue()]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
