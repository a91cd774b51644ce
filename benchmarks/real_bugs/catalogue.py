"""The bugs of the benchmark, which bugs.yaml lists."""

from dataclasses import dataclass, field
from pathlib import Path

import yaml

RELEASES = ("broken", "fixed")


@dataclass(frozen=True, kw_only=True)
class Bug:
    """A bug that a release of an engine had, and a small model that shows it.

    Attributes:
        what: What goes wrong, in a few words.
        report: The upstream issue or pull request, as "owner/repository#number".
        broken: A release of `engine` that has the bug.
        fixed: A later release that does not.
        cause: The name under which a verdict could report the bug, if we have one for its kind.
        weights: The trained model that the model is made from, or None for random weights.
        tokenizer: The model whose tokenizer goes with random weights.
        config: Changes to the model's config.json. None removes a key.
        tokenizer_config: The same for its tokenizer_config.json.
        otherwise: Another check to try on a bug that the default suites miss, as its `dtype`, or
            its `suite` and `settings`.
    """

    name: str
    what: str
    report: str
    engine: str
    broken: str
    fixed: str
    cause: str | None = None
    dtype: str = "bfloat16"
    weights: str | None = None
    tokenizer: str = "SmolLM2-135M"
    config: dict = field(default_factory=dict)
    tokenizer_config: dict = field(default_factory=dict)
    otherwise: dict | None = None


def _read_bugs():
    """Return the bugs of bugs.yaml by name."""
    entries = yaml.safe_load(Path(__file__).with_name("bugs.yaml").read_text(encoding="utf-8"))
    return {name: Bug(name=name, **fields) for name, fields in entries.items()}


BUGS = _read_bugs()
