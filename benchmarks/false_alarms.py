"""How often the paired gates fail a healthy engine, early looks included.

    python -m benchmarks.false_alarms [--alpha 0.00025] [--trials 100000] [--results FILE]

Each population is a table of (before, after) pairs whose true change is exactly what is allowed.
A trial draws its samples from it and goes through the looks, as a task does.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import special

from pytest_trtllm.gates import paired
from pytest_trtllm.gates.intervals import proportion_lower_bound

from .detection.tables import read_rows, table
from .provenance import append_row

RESULTS = Path(__file__).parent / "results" / "false_alarms.jsonl"
PAIRS = 20_000
# Trials whose z is this far short of the limit are not put to the gate. They could not fail.
SCREEN = 1.5


@dataclass(frozen=True)
class Population:
    """Pairs of scores before and after, whose true change is exactly what is allowed.

    `sizes` are the sample sizes to try. With `lengths`, the pairs are output lengths.
    `covered` says that the gate promises its false-alarm rate for such a population.
    """

    name: str
    before: np.ndarray
    after: np.ndarray
    sizes: tuple[int, ...] = (24, 512)
    lengths: bool = False
    covered: bool = True

    @cached_property
    def budget(self) -> float:
        """The population's true mean drop, or zero if it gains."""
        return max(float(np.mean(self.before - self.after)), 0.0)

    @cached_property
    def excesses(self) -> list[np.ndarray]:
        """For each way to fail, how far each pair is beyond what is allowed."""
        drops = self.before - self.after
        if not self.lengths:
            return [drops - self.budget]
        return [sign * drops - paired.LENGTH_TOLERANCE * self.before for sign in (1, -1)]


def flips(lost: float, gained: float) -> tuple[np.ndarray, np.ndarray]:
    """Return scores of 0 or 100 before and after, with these shares lost and gained."""
    place = (np.arange(PAIRS) + 0.5) / PAIRS
    before = place < 0.6
    return 100.0 * before, 100.0 * (before ^ (place < lost) ^ (place > 1 - gained))


def both_ways(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs together with their mirror images, since rounding favours neither run."""
    return np.concatenate((first, second)), np.concatenate((second, first))


def populations() -> Iterator[Population]:
    """Yield the populations to test: right-or-wrong scores, ROUGE scores and output lengths."""
    random = np.random.default_rng(0)

    def sometimes(share: float, changed: np.ndarray, same: np.ndarray) -> np.ndarray:
        """Return `same`, with about this share of its values taken from `changed`."""
        return np.where(random.random(len(same)) < share, changed, same)

    def rouge() -> np.ndarray:
        """Draw typical ROUGE scores, from 0 to 100."""
        return 100 * random.beta(4.5, 11, PAIRS)

    def length() -> np.ndarray:
        """Draw typical output lengths, in tokens."""
        return np.clip(random.lognormal(4, 0.6, PAIRS), 1, 256).round()

    many = (100, 1319)
    yield Population("right or wrong, 10% flip", *flips(0.05, 0.05), many)
    yield Population("right or wrong, at a budget of 1", *flips(0.04, 0.03), many)
    yield Population("right or wrong, at a budget of 5, no gains", *flips(0.05, 0), many)
    scores = rouge()
    sparse = both_ways(scores, sometimes(0.05, rouge(), scores))
    dense = both_ways(scores, sometimes(0.7, rouge(), scores))
    yield Population("ROUGE, 5% of texts change", *sparse)
    yield Population("ROUGE, 70% of texts change", *dense)
    yield Population(
        "ROUGE, half move by one word", *both_ways(scores, sometimes(0.5, scores + 2, scores))
    )
    yield Population(
        "ROUGE, at the budget, 3% collapse", sparse[0], sometimes(0.03, 0 * sparse[1], sparse[1])
    )
    yield Population("ROUGE, at the budget, all lose 3%", dense[0], 0.97 * dense[1])
    tokens = length()
    loops = both_ways(tokens, sometimes(0.05, np.full(PAIRS, 256.0), tokens))
    moved = both_ways(tokens, sometimes(0.5, length(), tokens))
    yield Population("length, 5% loop to the limit", *loops, lengths=True)
    yield Population("length, 10% longer", moved[0], 1.1 * moved[1], lengths=True)
    yield Population("length, 10% shorter", moved[0], 0.9 * moved[1], lengths=True)
    lopsided = scores + random.exponential(2, PAIRS) - 2
    yield Population("small losses, offset by rare large gains", scores, lopsided, covered=False)


def fails(population: Population, drawn: np.ndarray, alpha: float) -> bool:
    """Return whether the paired gate fails the pairs with these indices, at any of its looks."""
    before, after = population.before[drawn].tolist(), population.after[drawn].tolist()
    for size, share in paired.plan_looks(len(drawn), alpha):
        sides = before[:size], after[:size]
        look = paired.Look(*sides, paired.Metric(""), population.budget, share, lengths=sides)
        # The whole of `paired.judge` would also search for the smallest drop that fails.
        if paired.length_changed(look) if population.lengths else look.low > look.budget:
            return True
    return False


def alarms(
    population: Population, size: int, alpha: float, trials: int, screen: float = SCREEN
) -> int:
    """Return how many of `trials` random samples of `size` pairs the paired gate fails."""
    random, count = np.random.default_rng(size), 0
    excesses, limit = population.excesses, -special.ndtri(alpha) - screen
    for start in range(0, trials, 500):
        drawn = random.integers(len(population.before), size=(min(500, trials - start), size))
        near = np.zeros(len(drawn), bool)
        for values in (excess[drawn] for excess in excesses):
            for seen in (values[:, :look] for look, _ in paired.plan_looks(size, alpha)):
                spread = np.sqrt(np.einsum("ij,ij->i", seen, seen))
                near |= (seen.sum(1) > limit * spread) | (seen.min(1) > 0)
        count += sum(fails(population, trial, alpha) for trial in drawn[near])
    return count


def stated(population: Population, alpha: float) -> float:
    """Return the part of `alpha` that the gate gives to this population's kind of test."""
    return paired.split_alpha(alpha)[population.lengths]


def tables(path: Path = RESULTS) -> list[str]:
    """Return the Markdown table of the stored rows, with a line for each population."""
    by_population: dict[str, list[dict]] = {}
    for row in read_rows(path):
        by_population.setdefault(row["population"], []).append(row)
    lines = []
    for name, rows in by_population.items():
        worst = max(rows, key=lambda row: row["alarms"])
        trials = worst["trials"]
        bound = 1 - proportion_lower_bound(trials - worst["alarms"], trials, 0.025)
        counts = (f"{row['alarms']} at {row['samples']:,} samples" for row in rows)
        promise = "none" if worst["stated"] is None else f"{worst['stated']:.1e}"
        lines.append([name, *counts, f"{bound:.1e}", promise])
    headings = ["Population", "Alarms, small set", "Alarms, large set", "Bound", "Promised"]
    return [table(headings, lines)]


def main() -> None:
    """Store a row for each population and sample size that has none, and print their table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alpha", type=float, default=0.00025, help="one check's share")
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="FILE")
    arguments = parser.parse_args()
    alpha, trials = arguments.alpha, arguments.trials
    stored = read_rows(arguments.results)
    if any((row["alpha"], row["trials"]) != (alpha, trials) for row in stored):
        parser.error(f"{arguments.results} is of another alpha or count; pass another --results")
    done = {(row["population"], row["samples"]) for row in stored}
    for population in populations():
        for size in population.sizes:
            if (population.name, size) in done:
                continue
            row = {"population": population.name, "samples": size, "alpha": alpha, "trials": trials}
            row["alarms"] = alarms(population, size, alpha, trials)
            row["stated"] = stated(population, alpha) if population.covered else None
            append_row(arguments.results, row)
    print(*tables(arguments.results))


if __name__ == "__main__":
    main()
