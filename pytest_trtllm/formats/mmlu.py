"""Reading MMLU's questions, from the original headerless CSV files or from the hub
dataset's rows.
"""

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
    """One multiple-choice question, with its four choices and the letter of the right one."""

    text: str
    choices: Sequence[str]
    letter: str


def read_questions(path: Path) -> list[Question]:
    """Return the questions in one of MMLU's CSV files, skipping a header if it has one.

    Cells are kept exactly as they are, since a prompt that differs by a space scores differently.
    """
    questions = []
    for index, (line, cells) in enumerate(parse_rows(read_text(path), path, _is_question)):
        if _is_question(cells):
            text, *choices, letter = cells[: len(_HEADER)]
            questions.append(Question(text, choices, letter.upper()))
            continue
        is_header = index == 0 and [cell.strip().lower() for cell in cells] == _HEADER
        if not is_header:
            raise ConfigError(
                f"{path}, line {line}: {len(cells)} cells, the last {cells[-1]!r:.40}; MMLU's rows "
                "are a question, four choices and a bare letter, with no title above them"
            )
    if not questions:
        raise ConfigError(f"{path} has no questions; fetch it again")
    return questions


def _is_question(cells: Sequence[str]) -> bool:
    """Return whether a row is a question, four choices and a letter, with nothing after them."""
    width = len(_HEADER)
    if len(cells) < width or any(cells[width:]):
        return False
    text, *_, letter = cells[:width]
    return bool(text) and letter.upper() in LETTERS


def question_of(row: Mapping[str, Any]) -> Question:
    """Return the question in a row of the hub's MMLU dataset, whose answer is an index or a
    letter.
    """
    choices, answer = row["choices"], row["answer"]
    check.text("question", row["question"])
    if not isinstance(choices, list) or len(choices) != len(LETTERS):
        raise ConfigError(f"choices is {choices!r:.60}; give a list of four")
    letter = LETTERS[answer] if type(answer) is int and 0 <= answer < len(LETTERS) else answer
    check.one_of("answer", letter, LETTERS)
    return Question(row["question"], choices, letter)
