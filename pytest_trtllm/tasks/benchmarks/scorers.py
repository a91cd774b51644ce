"""Scoring functions for a task of the user's own: the built-in ones, and theirs by name."""

from __future__ import annotations

import ast
import inspect
import re
import runpy
import textwrap
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from importlib import import_module
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ...core import validation as check
from ...core.errors import ConfigError
from .rouge import rouge

# Takes the generated text and its row. Gives right or wrong, or a number from 0 to 1.
Scorer = Callable[[str, Mapping[str, Any]], bool | float]

# One, a list, or a mapping from the metrics' names. Ours go by their own names.
Scorers = Any

_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)")
_WHOLE = re.compile(r"(-?[0-9]+)\.0+")


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None


def _same_number(text: str, answer: str) -> bool:
    if not _NUMBER.fullmatch(answer):
        raise ConfigError(f"the answer {answer!r:.40} is not a number such as -1,234.5")
    return _last_number(text) == _last_number(answer)


_COMPARISONS: dict[str, Callable[[str, str], bool | float]] = {
    "exact": str.__eq__,
    "starts_with": str.startswith,
    "contains": str.__contains__,
    "number": _same_number,
    "rouge1": lambda text, answer: rouge(answer, text)[0] / 100,
}


def _against_answers(name: str, text: str, row: Mapping[str, Any]) -> bool | float:
    given = row.get("answer")
    answers = given if isinstance(given, list | tuple) else [given]
    usable = (type(answer) in (str, int, float) and str(answer).strip() for answer in answers)
    if not answers or not all(usable):
        raise ConfigError(f"answer is {given!r:.40}; give a text, a number or a list of them")
    return max(_COMPARISONS[name](text.strip(), str(answer).strip()) for answer in answers)


def with_whole_numbers(row: Any) -> Any:
    """pandas saves the answer 4 as 4.0 in a column that also holds a fraction, so both are right.

    They go into the row, so that scores stored for only one of them become stale.
    """
    given = row.get("answer") if isinstance(row, Mapping) else None
    answers = given if isinstance(given, list | tuple) else [given]
    whole = [found[1] for one in answers if (found := _WHOLE.fullmatch(str(one).strip()))]
    return {**row, "answer": [*answers, *whole]} if whole else row


def built_in(name: str) -> Scorer:
    check.one_of("scorer", name, _COMPARISONS)
    return partial(_against_answers, name)


def named(given: Scorers, lone: str = "score") -> dict[str, Any]:
    if isinstance(given, Mapping) or given is None:
        return dict(given or {})
    if not isinstance(given, list | tuple):
        return {lone: given}
    found = {
        getattr(one, "__name__", str(one) if isinstance(one, str) else lone): one for one in given
    }
    if len(found) < len(given):
        raise ConfigError("two scorers have one name; give a mapping from names to scorers")
    return found


def points(place: str, scorer: Callable[..., Any], *arguments: Any) -> float:
    try:
        value = scorer(*arguments)
    except Exception as error:  # the user's function may raise anything
        raise ConfigError(f"{place} raised {error!r}; make it score any text") from error
    if not isinstance(value, Real | np.bool_) or not 0 <= float(value) <= 1:
        raise ConfigError(f"{place} gave {value!r:.40}; return True, False or 0 to 1")
    return 100 * float(value)


def loaded(given: Scorers, base: Path) -> Scorers:
    """A config's setting, with the functions that it names."""
    if isinstance(given, Mapping):
        return {name: loaded(one, base) for name, one in given.items()}
    if isinstance(given, list | tuple):
        return [loaded(one, base) for one in given]
    return _imported(given, base) if isinstance(given, str) and ":" in given else given


def _imported(name: str, base: Path) -> Scorer:
    """`module:function`, from a file beside the config or else an installed module."""
    module, _, function = name.partition(":")
    beside = base / f"{module.removesuffix('.py').replace('.', '/')}.py"
    try:
        names = runpy.run_path(str(beside)) if beside.is_file() else vars(import_module(module))
    except Exception as error:  # the user's module may raise anything
        raise ConfigError(
            f"cannot load the scorer {name!r}: {error!r}; put working code in {beside}, or "
            "install the module"
        ) from None
    functions = {key: value for key, value in names.items() if callable(value)}
    check.one_of(f"function of {module}", function, functions)
    return functions[function]


def fingerprint(scorer: Callable[..., Any]) -> Any:
    """Return a scorer's source, and that of the helpers and constants it uses from its own file.

    Stored scores mean nothing once any of that changes.
    """
    if isinstance(scorer, partial):
        ours = scorer.func is _against_answers
        return [None if ours else fingerprint(scorer.func), repr((scorer.args, scorer.keywords))]
    named = scorer if inspect.isroutine(scorer) else type(scorer)
    try:
        source = inspect.getsource(named)
        module, _ = inspect.findsource(named)
    except (OSError, TypeError):
        return named.__qualname__
    helpers = _used_definitions(source, "".join(module))
    return [source, *helpers] if helpers else source


def _used_definitions(source: str, module: str) -> list[str]:
    """Return the module's top-level definitions that `source` uses, directly or through others."""
    definitions = [(node, _defined_names(node)) for node in ast.parse(module).body]
    try:
        pending = _global_names(textwrap.dedent(source))
    except SyntaxError:
        # The source of a lambda is the lines that it is on, which may be part of a statement.
        pending = set(re.findall(r"\w+", source))
    used: dict[int, str] = {}
    while pending:
        name = pending.pop()
        for node, names in definitions:
            if name in names and node.lineno not in used:
                used[node.lineno] = ast.get_source_segment(module, node) or ""
                pending |= _global_names(used[node.lineno])
    return [used[line] for line in sorted(used) if used[line] not in source]


def _defined_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return set()
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return {node.id for target in targets for node in ast.walk(target) if type(node) is ast.Name}


def _global_names(source: str) -> set[str]:
    """Return the names that the source reads, less those of its parameters."""
    nodes = list(ast.walk(ast.parse(source)))
    read = {node.id for node in nodes if type(node) is ast.Name and type(node.ctx) is ast.Load}
    return read - {node.arg for node in nodes if type(node) is ast.arg}
