"""The tables of the benchmarks, from the stored rows: python -m benchmarks.detection.tables"""

import json
from dataclasses import dataclass
from pathlib import Path

from pytest_trtllm.commands.faults import FAULTS

RESULTS = Path(__file__).parent / "results"
METHODS = ("ours", "exact text", "difflib 0.8", "top 5", "ROUGE")
_NAN = "the logprobs are NaN or infinite"


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@dataclass(frozen=True)
class Setting:
    """The rows of one model, precision and device."""

    name: str
    rows: list

    def of(self, kind):
        """The healthy run counts as harmless. A kernel that really gives NaN does not."""
        return {
            row["name"]: row["methods"]
            for row in self.rows
            if (row["kind"] == "fault") == (kind == "fault")
            and "methods" in row
            and not (kind == "harmless" and row["methods"]["ours"]["trials"][0][4] == _NAN)
        }

    def alarms(self, kind, method):
        return [name for name, found in self.of(kind).items() if found[method]["alarm"]]

    @property
    def methods(self):
        return [m for m in METHODS if all(m in found for found in self.of("fault").values())]

    @property
    def healthy(self):
        return self.of("harmless")["healthy"]


def settings(folder=RESULTS):
    found = {}
    for device, word in (("cpu", "CPU"), ("cuda", "GPU")):
        rows = read_rows(folder / f"{device}.jsonl")
        for row in sorted(rows, key=lambda r: ("random" in r["model"], r["model"].lower())):
            found.setdefault(f"{row['model']}, {row['dtype']}, {word}", []).append(row)
    return [Setting(name, rows) for name, rows in found.items()]


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def cost(tokens, seconds):
    return f"{tokens:,}; {seconds:.1f} s"


def detection(all_settings):
    rows = []
    for one in all_settings:
        cells = [
            f"{len(one.alarms('fault', m))} ({len(one.alarms('harmless', m))})"
            if m in one.methods
            else "-"
            for m in METHODS
        ]
        rows.append([one.name, f"{len(one.of('fault'))} ({len(one.of('harmless'))})", *cells])
    return table(["Model", "Faults (harmless)", *METHODS], rows)


def costs(all_settings):
    """Tokens of the healthy run. Seconds of the quickest like it, as jobs shared a machine."""
    rows = []
    for one in all_settings:
        runs = [*one.of("fault").values(), *one.of("harmless").values()]
        passed = [trial for run in runs for trial in run["ours"]["trials"] if trial[1] == "passed"]
        suites = [
            (tokens, min([own, *(trial[3] for trial in passed if trial[0] == name)]))
            for name, _, tokens, own, *_ in one.healthy["ours"]["trials"]
        ]
        cells = [
            cost(*suites[0]),
            cost(*map(sum, zip(*suites, strict=True))) if suites[1:] else "-",
        ]
        for method in ("top 5", "ROUGE"):
            tokens = one.healthy.get(method, {}).get("tokens")
            alike = [run[method] for run in runs if tokens and "tokens" in run[method]]
            times = [run["seconds"] for run in alike if run["tokens"] >= 0.9 * tokens]
            cells.append(cost(tokens, min(times)) if tokens else "-")
        rows.append([one.name, *cells])
    return table(["Model", "`short`", "All our suites", "Each text method", "ROUGE"], rows)


def misses(all_settings):
    """A star marks one that another method caught with no false alarm in that setting."""
    rows = []
    for one in all_settings:
        quiet = [m for m in one.methods[1:] if not one.alarms("harmless", m)]
        theirs = {name for method in quiet for name in one.alarms("fault", method)}
        missed = [name for name in one.of("fault") if name not in one.alarms("fault", "ours")]
        names = [f"`{name}`" + "\\*" * (name in theirs) for name in missed]
        rows += [[one.name, ", ".join(names)]] if names else []
    return table(["Model", "We miss"], rows)


def catalogue():
    areas = {}
    for fault in FAULTS:
        areas.setdefault(fault.area, []).append(f"`{fault.name}`")
    return table(["Area", "Faults"], [[area, ", ".join(names)] for area, names in areas.items()])


def tables(folder=RESULTS):
    found = settings(folder)
    return [detection(found), costs(found), misses(found), catalogue()]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
