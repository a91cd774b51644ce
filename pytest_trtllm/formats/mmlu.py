"""MMLU's questions: the original CSV files, which have no header, and the hub's rows."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import validation as check
from ..core.errors import ConfigError
from .text import read_text

LETTERS = ("A", "B", "C", "D")


@dataclass(frozen=True)
class Question:
    text: str
    choices: Sequence[str]
    letter: str


def read_questions(path: Path) -> list[Question]:
    """Only the published layout: a prompt that differs by a space scores differently."""
    reader = csv.reader(io.StringIO(read_text(path)), strict=True)
    step = "MMLU's rows are a question, four choices and a letter, with commas and no header"
    questions = []
    try:
        for cells in filter(any, reader):
            if len(cells) != len(LETTERS) + 2 or cells[-1] not in LETTERS:
                raise ConfigError(
                    f"{path}, line {reader.line_num}: {len(cells)} cells, the last "
                    f"{cells[-1]!r:.40}; {step}"
                )
            questions.append(Question(cells[0], cells[1:-1], cells[-1]))
    except csv.Error as error:
        raise ConfigError(f"{path}, line {reader.line_num}: {error}; {step}") from None
    if not questions:
        raise ConfigError(f"{path} has no questions; fetch it again")
    return questions


def question_of(row: Mapping[str, Any]) -> Question:
    choices, answer = row["choices"], row["answer"]
    check.text("question", row["question"])
    if not isinstance(choices, list) or len(choices) != len(LETTERS):
        raise ConfigError(f"choices is {choices!r:.60}; give a list of four")
    letter = LETTERS[answer] if type(answer) is int and 0 <= answer < len(LETTERS) else answer
    check.one_of("answer", letter, LETTERS)
    return Question(row["question"], choices, letter)
