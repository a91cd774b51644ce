"""Faults in reading text, writing it and ending it. Token ids in and out show none of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ....core.errors import Unsupported
from ....core.generation import Request, is_token_ids
from ..batch import Row
from ..engine import Engine
from .sampling import overriding


def doubled_bos(engine: Engine) -> None:
    """The engine adds a BOS to text, although the tokenizer or its chat template already has."""
    bos, plain_row = engine.tokenizer.raw.bos_token_id, engine.row
    if bos is None:
        raise Unsupported("this model has no BOS token, so it cannot be doubled")

    def row(request: Request) -> Row:
        found = plain_row(request)
        return (
            found if is_token_ids(request.prompt) else replace(found, prompt=(bos, *found.prompt))
        )

    engine.row = row  # type: ignore[method-assign]


def split_stop_word(engine: Engine) -> None:
    """A stop word is looked for in the newest token alone."""

    class Nearsighted(engine.continuation_class):  # type: ignore[name-defined]
        def stop_index(self) -> int | None:
            newest = self.decode(self.tokens[-1:])
            seen = any(word in newest for word in self.request.sampling.stop_words)
            return super().stop_index() if seen else None

    engine.continuation_class = Nearsighted


def streamed_stop_word(engine: Engine) -> None:
    """A stream sends the start of a stop word before it is known to be one."""

    class Eager(engine.continuation_class):  # type: ignore[name-defined]
        def settled_text(self) -> str:
            return self.text().rstrip("\N{REPLACEMENT CHARACTER}")

    engine.continuation_class = Eager


def broken_character(engine: Engine) -> None:
    """A stream sends the first bytes of a character without waiting for the rest."""

    class Hasty(engine.continuation_class):  # type: ignore[name-defined]
        def settled_text(self) -> str:
            unfinished = self.text().endswith("\N{REPLACEMENT CHARACTER}")
            return self.text() if unfinished else super().settled_text()

    engine.continuation_class = Hasty


def ignored_eos(engine: Engine) -> None:
    """The end token ends nothing."""

    class Endless(engine.continuation_class):  # type: ignore[name-defined]
        def __init__(self, request: Request, end_ids: Sequence[int], decode: Any) -> None:
            super().__init__(request, (), decode)

    engine.continuation_class = Endless


FAULTS: dict[str, Callable[[Engine], None]] = {
    "doubled-bos": doubled_bos,
    "split-stop-word": split_stop_word,
    "streamed-stop-word": streamed_stop_word,
    "broken-character": broken_character,
    "ignored-eos": ignored_eos,
    "ignored-min-length": overriding(min_length=0),
}
