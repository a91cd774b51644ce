"""The base class of drift tasks whose prompts are cut from filler text, to exact lengths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.frozen import thaw
from ...core.generation import Request
from ...core.llm import EngineInfo, Oracle
from ...gates.distance import LEVELS
from ...store.references import Reference
from ..filler import KEPT_TOKENS, Filler, Item, filler_text
from ..task import JudgeInputs, Recording
from . import oracle_paths
from .plan import Stage
from .task import DriftTask


class Workload(DriftTask):
    """A drift task whose prompts have exact lengths in tokens, and are cut from a bundled text.

    A subclass sets `items`, one for each request, in `prepare`. The reference stores the text's
    tokens once, and no prompt. It has noise floors at each of the `levels` of evidence.
    """

    items: Sequence[Item] = ()
    levels: Sequence[str] = LEVELS

    def identity(self) -> Mapping[str, Any]:
        """Return the filler text, which of its tokens each prompt takes, and the output lengths."""
        token_positions = Filler(range(KEPT_TOKENS))
        prompts = [token_positions.request(item).prompt for item in self.items]
        return {
            "prompts": [filler_text(), *prompts],
            "sampling": [item.steps for item in self.items],
        }

    def first_requests(self, oracle: Oracle) -> Sequence[Request]:
        """Return the items' requests as `record` first sends them to the oracle."""
        requests = map(Filler.of(oracle).request, self.items)
        return oracle_paths.with_top_k(
            oracle_paths.with_supported_ignore_eos(oracle.info, requests)
        )

    def record(self, oracle: Oracle) -> Recording:
        """Record the oracle's path for each item, and the tokens of the filler text."""
        recording = oracle_paths.record(oracle, self.first_requests(oracle), self.levels)
        return Recording(recording.rows, {**recording.facts, "filler": thaw(Filler.of(oracle))})

    def planned(self, reference: Reference) -> list[Request]:
        """Return each item's request, cut from the filler tokens that the reference stores."""
        filler = Filler.stored(reference)
        return [filler.request(item) for item in self.items]

    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        """Return a request's name, made of its index and prompt length, and no group."""
        return f"request {index} ({self.items[index].length + stage.prefilled_steps} tokens)", ""

    def fits(self, info: EngineInfo, index: int) -> bool:
        """Return whether the engine has room for an item's prompt together with its output."""
        return has_room(info, self.items[index].total)

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why the engine cannot run a workload, which is made of token ids, or None."""
        if not {"token_ids", "prefix"} <= set(info.features):
            return "the engine does not take and give token ids; use the similarity suite"
        return super().obstacle(info, inputs)

    def notes(self, info: EngineInfo) -> list[str]:
        """Return a line that counts the requests which are too long for the engine, if any are."""
        unfit = sum(not has_room(info, item.total) for item in self.items)
        if not unfit:
            return []
        return [f"{unfit} of {len(self.items)} requests are too long for the engine, and not sent"]


def has_room(info: EngineInfo, tokens: int) -> bool:
    """Return whether a request of so many tokens fits the loaded engine's context and KV cache.

    A server's limits are only known once it runs, so a plan may exceed them.
    """
    return all(tokens <= limit for limit in (info.max_seq_len, info.kv_cache_tokens) if limit)
