"""The tables of the real bugs, from the stored rows: python -m benchmarks.real_bugs.tables"""

from pathlib import Path

from ..detection.tables import read_rows, table
from .catalogue import BUGS, RELEASES

RESULTS = Path(__file__).parent / "results.jsonl"
DEFAULT, OTHERWISE, TOP_FIVE, ROUGE = "default suites", "otherwise", "top 5", "ROUGE"


def key_of(row):
    """Return what identifies a row: its bug, its release and its method."""
    return row["bug"], row["release"], row["method"]


class Outcomes:
    """The stored rows of one bug, by release and method."""

    def __init__(self, bug, rows):
        self.bug = bug
        self.rows = {key_of(row)[1:]: row for row in rows if row["bug"] == bug.name}

    def alarm(self, release, method):
        """Return whether a method failed one of the releases, or None if it did not run."""
        return self.rows.get((release, method), {}).get("alarm")

    @property
    def fixed_passes(self):
        """Whether the fixed release passed the default suites. An inconclusive check did not."""
        return self.rows["fixed", DEFAULT]["status"] == "passed"

    @property
    def has_run(self):
        """Whether the default suites have judged both releases."""
        return all((release, DEFAULT) in self.rows for release in RELEASES)

    @property
    def naming(self):
        """Whether the default suites' verdict names the cause: "yes", "no" or "wrongly"."""
        named = self.rows["broken", DEFAULT]["named"]
        if not named:
            return "no"
        return "yes" if named == self.bug.cause else "wrongly"


def judged():
    """Return the outcomes of every bug that has run, whether or not any method caught it."""
    rows = read_rows(RESULTS)
    return [bug for bug in (Outcomes(bug, rows) for bug in BUGS.values()) if bug.has_run]


def _count(alarms):
    """Return how many of a method's runs raised an alarm, as in "3 of 5", or a dash for no runs."""
    made = [alarm for alarm in alarms if alarm is not None]
    return f"{sum(made)} of {len(made)}" if made else "-"


def totals():
    """Return the table of how many bugs each method caught and named, and of its false alarms."""
    bugs = judged()
    lines = []
    for method in (DEFAULT, TOP_FIVE, ROUGE):
        caught = _count(bug.alarm("broken", method) for bug in bugs)
        on_trained = _count(bug.alarm("broken", method) for bug in bugs if bug.bug.weights)
        named = sum(bug.naming == "yes" for bug in bugs) if method == DEFAULT else "-"
        false_alarms = _count(bug.alarm("fixed", method) for bug in bugs)
        lines.append([method, caught, on_trained, named, false_alarms])
    return table(("Method", "Caught", "On trained models", "Named", "Fixed releases failed"), lines)


def _report_link(report):
    """Return a Markdown link to "owner/repository#number". GitHub redirects to a pull request."""
    repository, number = report.split("#")
    return f"[{repository.split('/')[1]} {number}](https://github.com/{repository}/issues/{number})"


def _caught(outcomes, method):
    """Return whether a method caught a bug, with any false alarm of it on the fixed release."""
    word = {True: "caught", False: "**missed**", None: "-"}[outcomes.alarm("broken", method)]
    return f"{word}, but fails the fix too" if outcomes.alarm("fixed", method) else word


def by_bug():
    """Return the table of every bug, with its report, releases, model and each method's outcome."""
    lines = []
    for outcomes in judged():
        bug = outcomes.bug
        rouge = _caught(outcomes, ROUGE)
        if row := outcomes.rows.get(("broken", ROUGE)):
            rouge += f": {row['sound']:.1f} to {row['score']:.1f}"
        lines.append(
            [
                f"{bug.what} ({_report_link(bug.report)})",
                f"{bug.engine} {bug.broken}, {bug.fixed}",
                f"{bug.weights or 'random'}, {bug.dtype}",
                _caught(outcomes, DEFAULT),
                outcomes.naming,
                "passes" if outcomes.fixed_passes else "**does not pass**",
                _caught(outcomes, TOP_FIVE),
                rouge,
            ]
        )
    headings = (
        "Bug",
        "Broken, fixed",
        "Weights",
        "Default suites",
        "Named",
        "The fix",
        "Top 5",
        "ROUGE",
    )
    return table(headings, lines)


def tables():
    """Return all the Markdown tables of the real bugs."""
    return [totals(), by_bug()]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
