"""Draws docs/detection.svg; needs matplotlib: python -m benchmarks.detection.plot"""

from collections import Counter
from itertools import accumulate

import matplotlib.pyplot as plt

from tests.support.models import ROOT

from .tables import settings

SHOWN = "pythia-14m, float16, GPU"


def our_curve(one):
    """Suites join in the order of faults caught for each token of a healthy run."""
    tokens = {name: count for name, _, count, *_ in one.healthy["ours"]["trials"]}
    ours = [found["ours"] for found in one.of("fault").values()]
    caught = Counter(found["trials"][-1][0] for found in ours if found["alarm"])
    order = sorted(tokens, key=lambda name: (name != "short", -caught[name] / tokens[name]))
    return [list(accumulate(side[name] for name in order)) for side in (tokens, caught)]


def main():
    one = next(setting for setting in settings() if setting.name == SHOWN)
    faults, harmless = len(one.of("fault")), len(one.of("harmless"))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "detection", "font.size": 10}
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")

    def label(method):
        return f"{method}: {len(one.alarms('harmless', method))} of {harmless} false alarms"

    tokens, caught = our_curve(one)
    axes.plot(tokens, caught, "o-", label=label("ours"))
    for text, at in (("short", 0), ("all suites", -1)):
        axes.annotate(text, (tokens[at], caught[at]), (6, -12), textcoords="offset points")
    for method, marker in zip(one.methods[1:], "s^vD", strict=False):
        place = one.healthy[method]["tokens"], len(one.alarms("fault", method))
        axes.plot(*place, marker, label=label(method))
    axes.set(xscale="log", xlim=(500, 100_000), ylim=(0, faults + 1), title=SHOWN)
    axes.set(xlabel="tokens generated for a healthy verdict", ylabel=f"faults caught, of {faults}")
    axes.grid(alpha=0.3)
    axes.legend(loc="center right")
    figure.savefig(ROOT / "docs/detection.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
