"""Draws docs/detection.svg; needs the extra `benchmarks`: python -m benchmarks.detection.plot"""

from collections import Counter
from itertools import accumulate

import matplotlib.pyplot as plt

from tests.support.models import ROOT

from .tables import settings

SHOWN = "pythia-14m, float16, CPU"


def our_curve(setting):
    """Return the cumulative tokens and faults caught as our suites are added one by one.

    Suites join in the order of faults caught for each token of a healthy run.
    """
    tokens = {name: count for name, _, count, *_ in setting.healthy["ours"]["trials"]}
    our_outcomes = [outcome["ours"] for outcome in setting.of("fault").values()]
    caught = Counter(outcome["trials"][-1][0] for outcome in our_outcomes if outcome["alarm"])
    order = sorted(tokens, key=lambda name: (name != "short", -caught[name] / tokens[name]))
    return [list(accumulate(side[name] for name in order)) for side in (tokens, caught)]


def main():
    """Plot faults caught against tokens for each method, and write docs/detection.svg."""
    setting = next(stored for stored in settings() if stored.name == SHOWN)
    faults = len(setting.of("fault"))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "detection", "font.size": 10}
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")

    def label(method):
        """Return a method's legend entry, with its count of false alarms."""
        alarms, tried = setting.alarms("harmless", method), setting.tried("harmless", method)
        return f"{method}: {len(alarms)} of {len(tried)} false alarms"

    tokens, caught = our_curve(setting)
    axes.plot(tokens, caught, "o-", label=label("ours"))
    for text, index in (("drift", 0), ("all suites", -1)):
        axes.annotate(text, (tokens[index], caught[index]), (6, -12), textcoords="offset points")
    for method, marker in zip(setting.methods[1:], "s^vD", strict=False):
        place = setting.healthy[method]["tokens"], len(setting.alarms("fault", method))
        axes.plot(*place, marker, label=label(method))
    axes.set(xscale="log", xlim=(500, 100_000), ylim=(0, faults + 1), title=SHOWN)
    axes.set(xlabel="tokens generated for a healthy verdict", ylabel=f"faults caught, of {faults}")
    axes.grid(alpha=0.3)
    axes.legend(loc="center right")
    figure.savefig(ROOT / "docs/detection.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
