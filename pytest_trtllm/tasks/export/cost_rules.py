"""The rules for what quantisation costs on a text. The table is at the end.

Without a budget, an export's KL divergence from its original is compared with that of our own
round-to-nearest quantisation to the same format, called plain rounding here. A loss is a negative
log-likelihood. benchmarks/README.md has the evidence for the margin.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...core.quantization import Stretch
from ...core.statistics.export import ExportCostStats
from ...core.verdict import HARD_FAILURE, INCONCLUSIVE, NOTICE, PASSED, REGRESSION, Finding
from ...gates.intervals import confidence_half_width
from ...gates.rules import Rule, apply, with_cells

# An export fails if its KL is significantly more than this many times that of plain rounding.
MARGIN = 1.5
# It passes only if its KL is significantly less than this many times that.
GROSS_RATIO = 3.0
# In nats a token. Sound 4-bit exports of a model of 135M reach 0.35, or 0.75 if rotated.
UNRELATED = 1.5
# A rise of this many nats a token doubles perplexity, which is a gross fault in any format.
_DOUBLING = math.log(2)
# A KL that is added to plain rounding's. Exporters fold scales in bfloat16, which alone costs this.
_NEGLIGIBLE_KL = 0.002
# In nats a token. It keeps the perplexity of a wrecked model from overflowing.
_MAX_LOSS = 100
# The level of each one-sided bound. It is fixed, and no share of the run's false alarms, so that
# the same files get the same verdict in a run of any size.
_ALPHA = 0.001
_MORE_TEXT = "give the export suite more text with `file` and `samples`"


@dataclass(frozen=True)
class Cost:
    """How far an export is from its original on a text, with confidence bounds for that text.

    `has_rounding` says that plain rounding to the same format was measured too. `derived` says that
    the checkpoint was trained or rotated as well as quantised. `budget` is the rise of perplexity
    that the user allows, in percent.
    """

    stretches: Sequence[Stretch]
    has_rounding: bool = True
    derived: bool = False
    budget: float | None = None

    @cached_property
    def tokens(self) -> int:
        """Return how many tokens were scored."""
        return sum(stretch.tokens for stretch in self.stretches)

    @property
    def is_only_rounded(self) -> bool:
        """Return whether the export should differ from its original by quantisation alone."""
        return self.has_rounding and not self.derived

    @property
    def top1_agreement(self) -> float:
        """Return the fraction of positions at which export and original have the same top token."""
        return self._per_token(stretch.same for stretch in self.stretches)

    @property
    def original_perplexity(self) -> float:
        """Return the original model's perplexity on the text."""
        return _perplexity(self._per_token(stretch.before for stretch in self.stretches))

    @property
    def export_perplexity(self) -> float:
        """Return the export's perplexity on the text."""
        return _perplexity(self._per_token(stretch.after for stretch in self.stretches))

    @property
    def rounding_perplexity(self) -> float:
        """Return the perplexity on the text after plain rounding to the export's format."""
        return _perplexity(self._per_token(stretch.rounding_after for stretch in self.stretches))

    @property
    def perplexity_rise(self) -> float:
        """Return by how many percent the export's perplexity is above the original's."""
        return 100 * (self.export_perplexity / self.original_perplexity - 1)

    @property
    def rounding_perplexity_rise(self) -> float:
        """Return by how many percent plain rounding raises the original's perplexity."""
        return 100 * (self.rounding_perplexity / self.original_perplexity - 1)

    @property
    def kl(self) -> float:
        """Return the export's KL divergence from the original, in nats a token."""
        return max(self._per_token(stretch.kl for stretch in self.stretches), 0.0)

    @property
    def rounding_kl(self) -> float:
        """Return plain rounding's KL from the original in nats a token, plus a small allowance."""
        kl = self._per_token(stretch.rounding_kl for stretch in self.stretches)
        return max(kl, 0.0) + _NEGLIGIBLE_KL

    @cached_property
    def kl_noise(self) -> float:
        """Return the confidence half-width of the export's KL, in nats, relative to plain rounding.

        Both are measured on the same tokens, so a text that is hard for both adds no noise.
        """
        ratio = self.kl / self.rounding_kl
        return _half_width([(s.kl - ratio * s.rounding_kl) / s.tokens for s in self.stretches])

    @property
    def kl_limit(self) -> float:
        """Return the KL above which the export is significantly worse than the margin allows."""
        return MARGIN * self.rounding_kl + self.kl_noise

    @property
    def gross_kl(self) -> float:
        """Return the KL, in nats a token, from which a fault counts as gross.

        Plain rounding of activations can wreck a model, and must not excuse a wrecked export. So
        this is also bounded by what rounding the weights alone costs.
        """
        weights_only = self._per_token(stretch.weight_rounding_kl for stretch in self.stretches)
        return min(GROSS_RATIO * self.rounding_kl, weights_only + _DOUBLING, UNRELATED)

    @property
    def excess_loss(self) -> float:
        """Return the nats a token by which the export's loss exceeds what its format explains."""
        export_loss = self._per_token(stretch.after for stretch in self.stretches)
        return export_loss - self._per_token(self._explained_losses)

    @property
    def loss_noise(self) -> float:
        """Return the confidence half-width of the export's excess loss, in nats a token."""
        pairs = zip(self.stretches, self._explained_losses, strict=True)
        return _half_width([(stretch.after - loss) / stretch.tokens for stretch, loss in pairs])

    @property
    def _explained_losses(self) -> list[float]:
        """Return the loss on each stretch of text that the export's format explains.

        That is plain rounding's loss, or the original's if rounding is unknown or wrecks the model.
        """
        rounding_wrecks = self.rounding_kl > self.gross_kl
        if self.has_rounding and not rounding_wrecks:
            return [stretch.rounding_after for stretch in self.stretches]
        return [stretch.before for stretch in self.stretches]

    def _per_token(self, sums: Iterable[float]) -> float:
        """Return the mean per token of a metric, given its sum over each stretch of text."""
        return float(sum(sums)) / self.tokens

    def statistics(self) -> ExportCostStats:
        """Return the metrics that results.json keeps, with plain rounding's if they are finite."""
        knows_rounding = self.has_rounding and math.isfinite(self.rounding_perplexity_rise)
        return ExportCostStats(
            tokens=self.tokens,
            kl=self.kl,
            top1=self.top1_agreement,
            before=self.original_perplexity,
            after=self.export_perplexity,
            limit=self.budget,
            rounding_kl=self.rounding_kl if knows_rounding else None,
            rounding_after=self.rounding_perplexity if knows_rounding else None,
        )

    def __str__(self) -> str:
        text = (
            f"perplexity {self.original_perplexity:.2f} -> {self.export_perplexity:.2f} "
            f"({self.perplexity_rise:+.2f}%), KL {self.kl:.3g} nats, top-1 agreement "
            f"{self.top1_agreement:.1%}, over {self.tokens:,} tokens"
        )
        if self.has_rounding:
            text += (
                f"; plain rounding to the same format costs {self.rounding_perplexity_rise:+.2f}% "
                f"and {self.rounding_kl:.3g} nats"
            )
        return text


def _perplexity(loss: float) -> float:
    """Return the perplexity for a mean loss in nats a token, capped so that it cannot overflow."""
    return math.exp(min(loss, _MAX_LOSS))


def _half_width(values: Sequence[float]) -> float:
    """Return the half-width of a one-sided confidence bound on the values' mean.

    It is infinite if any value is NaN or infinite.
    """
    if not all(map(math.isfinite, values)):
        return math.inf
    return confidence_half_width(values, _ALPHA)


def _not_finite(cost: Cost) -> str | None:
    """Return a message if the export's perplexity is NaN or infinite."""
    if math.isfinite(cost.perplexity_rise):
        return None
    return "the export gives NaN or infinity, even in float32"


def _no_yardstick(cost: Cost) -> str | None:
    """Return a message if there is no budget, and plain rounding gives no finite KL to compare."""
    if cost.budget is not None or math.isfinite(cost.rounding_kl):
        return None
    return f"our own rounding gives NaN or infinity, so only a budget can judge the cost: {cost}"


def _over_budget(cost: Cost) -> Finding | None:
    """Return a finding if the user set a budget, and perplexity rises by more than that."""
    if cost.budget is None or cost.perplexity_rise <= cost.budget:
        return None
    summary = f"quantisation costs more than the budget of {cost.budget:.3g}%: {cost}"
    return with_cells(summary, *_table_cells(cost))


def _over_rounding(cost: Cost) -> str | None:
    """Return a message if the export's KL is significantly over MARGIN times plain rounding's.

    This applies only without a budget, to an export that is quantised and not derived.
    """
    if cost.budget is not None or not cost.is_only_rounded or cost.kl <= cost.kl_limit:
        return None
    return (
        f"the export's KL from the original is {cost.kl / cost.rounding_kl:.2f} times that of "
        f"plain rounding, which is significantly over the margin of {MARGIN}: {cost}"
    )


def _far_from_model(cost: Cost) -> str | None:
    """Return a message if perplexity is significantly over twice what the format explains.

    This applies only without a budget, to a checkpoint that is derived or not quantised.
    """
    if cost.budget is not None or cost.is_only_rounded:
        return None
    if cost.excess_loss - cost.loss_noise <= _DOUBLING:
        return None
    return f"the checkpoint's perplexity is over twice what its format explains: {cost}"


def _gross(cost: Cost) -> str | None:
    """Return a message if there is no budget and a gross fault cannot be ruled out.

    Either the export is too far from its original, or its confidence interval is too wide.
    """
    if cost.budget is not None:
        return None
    if cost.is_only_rounded:
        is_far = cost.kl >= cost.gross_kl
        is_uncertain = cost.kl + cost.kl_noise >= cost.gross_kl
    else:
        is_far = cost.kl >= UNRELATED or cost.excess_loss >= _DOUBLING
        is_uncertain = cost.excess_loss + cost.loss_noise >= _DOUBLING
    if is_far:
        return f"the export is too far from its original to rule out a gross fault: {cost}"
    if is_uncertain:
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
    """Return the rules' findings on an export's cost, and a note with its metrics if finite."""
    findings = apply(RULES, cost)
    if math.isfinite(cost.perplexity_rise):
        statistics_note = Finding(
            "",
            measured=cost.perplexity_rise,
            limit=cost.budget,
            data=cost.statistics().to_data(),
            shown=_table_cells(cost),
        )
        findings.append(statistics_note)
    return findings


def _table_cells(cost: Cost) -> tuple[str, str]:
    """Return the measured cost and its limit, in the words of the table of verdicts."""
    measured = f"perplexity {cost.export_perplexity:.2f} (original {cost.original_perplexity:.2f})"
    if cost.budget is not None:
        return measured, f"{cost.original_perplexity * (1 + cost.budget / 100):.2f}"
    if cost.is_only_rounded:
        limit = min(cost.kl_limit, max(cost.gross_kl - cost.kl_noise, 0))
        return f"{measured}, KL {cost.kl:.3g}", f"KL up to {limit:.3g}"
    return measured, "-"
