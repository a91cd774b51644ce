"""The export gate's rules, and the cost of quantisation. The tables are at the end."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..core.frozen import thaw
from ..core.quantization import TensorFault
from ..core.verdict import HARD_FAILURE, INCONCLUSIVE, NOTICE, PASSED, REGRESSION, Finding
from .rules import Rule, apply

# In nats a token. Sound 4-bit exports of a model of 135M reach about 0.35.
UNRELATED = 1.5
_SHOWN = 20


@dataclass(frozen=True)
class Cost:
    """`before` and `after` are perplexities, and `limit` is a rise of it in percent."""

    tokens: int
    kl: float
    top1: float
    before: float
    after: float
    limit: float | None = None

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, float]]) -> Cost:
        tokens = sum(row["tokens"] for row in rows)
        kl, same, *losses = (
            sum(row[name] for row in rows) / tokens for name in ("kl", "same", "before", "after")
        )
        before, after = (math.exp(min(loss, 100)) for loss in losses)
        return cls(int(tokens), max(kl, 0.0), same, before, after)

    @property
    def rise(self) -> float:
        return 100 * (self.after / self.before - 1)

    @property
    def is_related(self) -> bool:
        return self.kl < UNRELATED

    def __str__(self) -> str:
        return (
            f"perplexity {self.before:.2f} -> {self.after:.2f} ({self.rise:+.2f}%), KL "
            f"{self.kl:.3g} nats, top-1 agreement {self.top1:.1%}, over {self.tokens:,} tokens"
        )


@dataclass(frozen=True)
class Examined:
    matrices: int
    faults: Sequence[TensorFault]
    rotated: bool = False
    cost: Cost | None = None

    @property
    def incomparable(self) -> bool:
        """Damage to most tensors looks the same. Only the model's outputs tell the two apart."""
        return self.rotated or 2 * sum(fault.unlike for fault in self.faults) > self.matrices

    @property
    def damage(self) -> list[TensorFault]:
        excused = self.incomparable and (not self.cost or self.cost.is_related)
        return [fault for fault in self.faults if not (fault.unlike and excused)]


def _damaged(found: Examined) -> Finding | None:
    if not (lines := [f"{fault.tensor} {fault.text}" for fault in found.damage]):
        return None
    others = f", and {len(lines) - 1:,} more" * (len(lines) > 1)
    shown = [*lines[1:_SHOWN], "No engine ran: the fault is in the files. Export the model again."]
    return Finding(lines[0] + others, shown, data={"tensors": [f.tensor for f in found.damage]})


def _unrelated(found: Examined) -> str | None:
    far = found.incomparable and found.cost and not found.cost.is_related
    return f"the rotated export does not behave like its original: {found.cost}" if far else None


def _incomparable(found: Examined) -> str | None:
    if not found.incomparable:
        return None
    how = "rotated" if found.rotated else "rotated or trained further"
    return f"the export was {how}, so a wrong value in its tensors would only show in its cost"


def _faithful(found: Examined) -> str | None:
    if found.incomparable:
        return f"its {found.matrices:,} matrices are whole, and it behaves like its original"
    return f"its {found.matrices:,} matrices match the original's" if found.matrices else None


def _not_finite(cost: Cost) -> str | None:
    return None if math.isfinite(cost.rise) else "the export gives NaN or infinity, even in float32"


def _over_budget(cost: Cost) -> str | None:
    over = cost.limit is not None and cost.rise > cost.limit
    return f"quantisation costs more than the budget of {cost.limit:.3g}%: {cost}" if over else None


def _gross(cost: Cost) -> str | None:
    if cost.is_related or cost.limit is not None:
        return None
    return f"the export hardly behaves like its original: {cost}. If that is meant, set a budget"


RULES: tuple[Rule[Examined], ...] = (
    Rule("damaged", HARD_FAILURE, _damaged, "A tensor or a scale is wrong"),
    Rule("unrelated", HARD_FAILURE, _unrelated, f"It was rotated, and its KL is over {UNRELATED}"),
    Rule("incomparable", NOTICE, _incomparable, "It was rotated or trained further"),
    Rule("faithful", PASSED, _faithful, "No rule above found a fault"),
)
COST_RULES: tuple[Rule[Cost], ...] = (
    Rule("not-finite", HARD_FAILURE, _not_finite, "A logprob is NaN or infinite"),
    Rule("over-budget", REGRESSION, _over_budget, "Perplexity rises by more than the budget"),
    Rule("gross", INCONCLUSIVE, _gross, f"There is no budget, and the KL is over {UNRELATED}"),
    Rule("within-budget", PASSED, str, "No rule above found anything"),
    Rule("cost", NOTICE, "quantisation's cost: {}".format, "Always"),
)


def judge_cost(cost: Cost, limit: float | None) -> list[Finding]:
    most = "-" if limit is None else f"{cost.before * (1 + limit / 100):.2f}"
    shown = f"perplexity {cost.before:.2f} -> {cost.after:.2f}", most
    figures = Finding("", measured=cost.rise, limit=limit, data=thaw(cost), shown=shown)
    found = apply(COST_RULES, replace(cost, limit=limit))
    return [*found, figures] if math.isfinite(cost.rise) else found
