"""The rules for what quantisation costs on a text. The table is at the end.

Without a budget, an export's KL divergence from its original is compared with that of our own
round-to-nearest quantisation to the same format. benchmarks/README.md has the margin's evidence.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...core.quantization import Stretch
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, NOTICE, PASSED, REGRESSION, Finding
from ...gates.intervals import reach
from ...gates.rules import Rule, apply

# An export fails if its KL is significantly more than this many times that of our own rounding.
MARGIN = 1.5
# It passes only if its KL is significantly less than this many times that.
GROSS_RATIO = 3.0
# In nats a token. Sound 4-bit exports of a model of 135M reach 0.35, or 0.75 if rotated.
UNRELATED = 1.5
# A rise of this many nats a token doubles perplexity, which is a gross fault in any format.
_DOUBLING = math.log(2)
# A KL that is added to our rounding's. Exporters fold scales in bfloat16, which alone costs this.
_NEGLIGIBLE = 0.002
# The level of each one-sided bound. It is fixed, and no share of the run's false alarms, so that
# the same files get the same verdict in a run of any size.
_ALPHA = 0.001
_MORE_TEXT = "give the export suite more text with `file` and `samples`"


@dataclass(frozen=True)
class Cost:
    """An export's figures on a text, with confidence bounds for the choice of that text.

    `has_rounding` says that our own rounding was measured too. `derived` is the row's key, and
    `budget` is the rise of perplexity that the user allows, in percent.
    """

    stretches: Sequence[Stretch]
    has_rounding: bool = True
    derived: bool = False
    budget: float | None = None

    @cached_property
    def tokens(self) -> int:
        return sum(stretch.tokens for stretch in self.stretches)

    @property
    def is_only_rounded(self) -> bool:
        """Whether rounding is all that should set it apart from the original."""
        return self.has_rounding and not self.derived

    def mean(self, figure: str) -> float:
        """Return the mean per token of one field of the stretches."""
        return float(sum(getattr(stretch, figure) for stretch in self.stretches)) / self.tokens

    def perplexity(self, figure: str) -> float:
        return math.exp(min(self.mean(figure), 100))

    def rise(self, figure: str = "after") -> float:
        """Return by how many percent that perplexity is above the original's."""
        return 100 * (self.perplexity(figure) / self.perplexity("before") - 1)

    @property
    def kl(self) -> float:
        return max(self.mean("kl"), 0.0)

    @property
    def rounding_kl(self) -> float:
        return max(self.mean("rounding_kl"), 0.0) + _NEGLIGIBLE

    @cached_property
    def kl_noise(self) -> float:
        """How far the choice of text may have moved the KL, relative to our rounding's.

        Both are measured on the same tokens, so a text that is hard for both adds no noise.
        """
        ratio = self.kl / self.rounding_kl
        residuals = [(s.kl - ratio * s.rounding_kl) / s.tokens for s in self.stretches]
        return self._reach(residuals)

    @property
    def kl_limit(self) -> float:
        """The KL above which the export is significantly worse than the margin allows."""
        return MARGIN * self.rounding_kl + self.kl_noise

    @property
    def gross_kl(self) -> float:
        """The KL from which a fault is gross.

        Plain rounding of activations can wreck a model, and must not excuse a wrecked export.
        """
        over_weights = self.mean("weight_rounding_kl") + _DOUBLING
        return min(GROSS_RATIO * self.rounding_kl, over_weights, UNRELATED)

    @property
    def excess_loss(self) -> float:
        """The nats a token by which its loss exceeds our rounding's, or else the original's."""
        return self.mean("after") - self.mean(self._yardstick)

    @property
    def loss_noise(self) -> float:
        losses = [(s.after - getattr(s, self._yardstick)) / s.tokens for s in self.stretches]
        return self._reach(losses)

    @property
    def _yardstick(self) -> str:
        wrecked = self.rounding_kl > self.gross_kl
        return "rounding_after" if self.has_rounding and not wrecked else "before"

    def _reach(self, values: Sequence[float]) -> float:
        if not all(map(math.isfinite, values)):
            return math.inf
        return reach(values, _ALPHA)

    def figures(self) -> dict[str, float | None]:
        """Return the figures that results.json keeps."""
        figures = {
            "tokens": self.tokens,
            "kl": self.kl,
            "top1": self.mean("same"),
            "before": self.perplexity("before"),
            "after": self.perplexity("after"),
            "limit": self.budget,
        }
        if self.has_rounding and math.isfinite(self.rise("rounding_after")):
            figures["rounding_kl"] = self.rounding_kl
            figures["rounding_after"] = self.perplexity("rounding_after")
        return figures

    def __str__(self) -> str:
        text = (
            f"perplexity {self.perplexity('before'):.2f} -> {self.perplexity('after'):.2f} "
            f"({self.rise():+.2f}%), KL {self.kl:.3g} nats, top-1 agreement "
            f"{self.mean('same'):.1%}, over {self.tokens:,} tokens"
        )
        if self.has_rounding:
            text += (
                f"; plain rounding to the same format costs {self.rise('rounding_after'):+.2f}% "
                f"and {self.rounding_kl:.3g} nats"
            )
        return text


def _not_finite(cost: Cost) -> str | None:
    if math.isfinite(cost.rise()):
        return None
    return "the export gives NaN or infinity, even in float32"


def _no_yardstick(cost: Cost) -> str | None:
    if cost.budget is not None or math.isfinite(cost.rounding_kl):
        return None
    return f"our own rounding gives NaN or infinity, so only a budget can judge the cost: {cost}"


def _over_budget(cost: Cost) -> str | None:
    if cost.budget is None or cost.rise() <= cost.budget:
        return None
    return f"quantisation costs more than the budget of {cost.budget:.3g}%: {cost}"


def _over_rounding(cost: Cost) -> str | None:
    if cost.budget is not None or not cost.is_only_rounded or cost.kl <= cost.kl_limit:
        return None
    return (
        f"the export's KL from the original is {cost.kl / cost.rounding_kl:.2f} times that of "
        f"plain rounding, which is significantly over the margin of {MARGIN}: {cost}"
    )


def _far_from_model(cost: Cost) -> str | None:
    if cost.budget is not None or cost.is_only_rounded:
        return None
    if cost.excess_loss - cost.loss_noise <= _DOUBLING:
        return None
    return f"the checkpoint's perplexity is over twice what its format explains: {cost}"


def _gross(cost: Cost) -> str | None:
    if cost.budget is not None:
        return None
    if cost.is_only_rounded:
        is_far = cost.kl >= cost.gross_kl
        is_unsure = cost.kl + cost.kl_noise >= cost.gross_kl
    else:
        is_far = cost.kl >= UNRELATED or cost.excess_loss >= _DOUBLING
        is_unsure = cost.excess_loss + cost.loss_noise >= _DOUBLING
    if is_far:
        return f"the export is too far from its original to rule out a gross fault: {cost}"
    if is_unsure:
        return f"this text is too short to rule out a gross fault: {cost}; {_MORE_TEXT}"
    return None


RULES: tuple[Rule[Cost], ...] = (
    Rule("not-finite", HARD_FAILURE, _not_finite, "A logprob is NaN or infinite"),
    Rule("over-budget", REGRESSION, _over_budget, "Perplexity rises by more than the budget"),
    Rule("no-yardstick", INCONCLUSIVE, _no_yardstick, "Our own rounding gives NaN", final=True),
    Rule(
        "over-rounding",
        REGRESSION,
        _over_rounding,
        f"Without a budget, the KL is significantly over {MARGIN} times that of plain rounding",
        final=True,
    ),
    Rule(
        "far-from-model",
        REGRESSION,
        _far_from_model,
        "Without a budget, a derived checkpoint has significantly over twice the perplexity",
        final=True,
    ),
    Rule("gross", INCONCLUSIVE, _gross, "Without a budget, a gross fault cannot be ruled out"),
    Rule("within-budget", PASSED, str, "No rule above found anything"),
    Rule("cost", NOTICE, "quantisation's cost: {}".format, "Always"),
)


def judge(cost: Cost) -> list[Finding]:
    """Return the findings of the rules, and a note with the figures for the reports."""
    findings = apply(RULES, cost)
    if not math.isfinite(cost.rise()):
        return findings
    before = cost.perplexity("before")
    shown = f"perplexity {before:.2f} -> {cost.perplexity('after'):.2f}", "-"
    if cost.budget is not None:
        shown = shown[0], f"{before * (1 + cost.budget / 100):.2f}"
    elif cost.is_only_rounded:
        limit = min(cost.kl_limit, max(cost.gross_kl - cost.kl_noise, 0))
        shown = f"{shown[0]}, KL {cost.kl:.3g}", f"KL {limit:.3g}"
    figures = Finding("", measured=cost.rise(), limit=cost.budget, data=cost.figures(), shown=shown)
    return [*findings, figures]
