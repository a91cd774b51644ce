"""What the code of one test did with its engines, apart from any check that it asked for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import pytest

from ..core.llm import EngineInfo
from ..core.spec import LLMSpec
from ..core.verdict import NO_TOKENS, OWN_ASSERTIONS, RAN, Result


@dataclass
class OwnEngines:
    """The engines that a test's own code has used so far.

    Attributes:
        specs: Those that it has loaded by calling `LLM`, or has had output from, by their keys.
        outputs_from: What each engine that gave it some output says of itself.
        tokens: The number of tokens in that output, which is 0 for a server that gives only text.
    """

    specs: dict[str, LLMSpec] = field(default_factory=dict)
    outputs_from: list[EngineInfo] = field(default_factory=list)
    tokens: int = 0

    def described(self, result: Result) -> Result:
        """Return the result of a test without a verdict, with its engines and what they made."""
        if self.specs:
            models = _joined(spec.name for spec in self.specs.values())
            labels = _joined(spec.label for spec in self.specs.values())
            result = replace(result, model=models, configuration=labels)
        if result.status == RAN:
            result = replace(result, summary=OWN_ASSERTIONS if self.outputs_from else NO_TOKENS)
        return replace(
            result,
            backend=_joined(info.backend for info in self.outputs_from),
            device=_joined(info.device for info in self.outputs_from),
            tokens=self.tokens,
        )


def _joined(names: Iterable[str]) -> str:
    """Return the distinct names in their order, as one text."""
    return " + ".join(dict.fromkeys(names))


OWN_ENGINES = pytest.StashKey[OwnEngines]()
