"""MMLU's questions: the original CSV files, which have no header, and the hub's rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from .delimited import parse_rows
from .text import read_text

LETTERS = ("A", "B", "C", "D")
_HEADER = ["question", "a", "b", "c", "d", "answer"]


@dataclass(frozen=True)
class Question:
    text: str
    choices: Sequence[str]
    letter: str


def read_questions(path: Path) -> list[Question]:
    """Cells are kept exactly: a prompt that differs by a space scores differently."""
    questions = []
    for number, (line, cells) in enumerate(parse_rows(read_text(path), path, _is_question)):
        if _is_question(cells):
            questions.append(Question(cells[0], cells[1:5], cells[5].upper()))
        elif number or [cell.strip().lower() for cell in cells] != _HEADER:
            raise ConfigError(
                f"{path}, line {line}: {len(cells)} cells, the last {cells[-1]!r:.40}; MMLU's rows "
                "are a question, four choices and a bare letter, with no title above them"
            )
    if not questions:
        raise ConfigError(f"{path} has no questions; fetch it again")
    return questions


def _is_question(cells: Sequence[str]) -> bool:
    return len(cells) > 5 and bool(cells[0]) and cells[5].upper() in LETTERS and not any(cells[6:])


def question_of(row: Mapping[str, Any]) -> Question:
    choices, answer = row["choices"], row["answer"]
    check.text("question", row["question"])
    if not isinstance(choices, list) or len(choices) != len(LETTERS):
        raise ConfigError(f"choices is {choices!r:.60}; give a list of four")
    letter = LETTERS[answer] if type(answer) is int and 0 <= answer < len(LETTERS) else answer
    check.one_of("answer", letter, LETTERS)
    return Question(row["question"], choices, letter)
