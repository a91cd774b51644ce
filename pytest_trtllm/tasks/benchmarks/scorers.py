"""The scoring functions of a user's own task: the built-in ones, and loading and running theirs.

A scorer is part of a reference's fingerprint. A user's goes by its source text, and a built-in one
by its name alone. So a change to what a built-in scorer computes does not make references stale.
"""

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

# Takes the generated text and its row. Returns right or wrong, or a number from 0 to 1.
Scorer = Callable[[str, Mapping[str, Any]], bool | float]
# Takes all generated texts and their rows, and returns one such result.
CorpusScorer = Callable[[list[str], list[Mapping[str, Any]]], bool | float]
# A scorer, a list of them, or a mapping from metrics' names to them. A built-in one is its name.
Scorers = Any

_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0+")


def _last_number(text: str) -> Decimal | None:
    """Return the value of the last number in a text, such as -1,234.5, or None if it has none."""
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _same_number(text: str, answer: str) -> bool:
    """Return whether the text's last number equals the answer, which must be a number."""
    if not _NUMBER.fullmatch(answer):
        raise ConfigError(f"the answer {answer!r:.40} is not a number such as -1,234.5")
    return _last_number(text) == _last_number(answer)


# The built-in scorers by name. Each takes the generated text and one right answer.
_COMPARISONS: dict[str, Callable[[str, str], bool | float]] = {
    "exact": str.__eq__,
    "starts_with": str.startswith,
    "contains": str.__contains__,
    "number": _same_number,
    "rouge1": lambda text, answer: rouge(answer, text)[0] / 100,
}


def _against_answers(name: str, text: str, row: Mapping[str, Any]) -> bool | float:
    """Return the named built-in scorer's best result for a text against any of a row's answers.

    White space around both is ignored. Raise ConfigError if the row has no usable `answer`.
    """
    cell = row.get("answer")
    answers = cell if isinstance(cell, list | tuple) else [cell]
    usable = (type(answer) in (str, int, float) and str(answer).strip() for answer in answers)
    if not answers or not all(usable):
        raise ConfigError(f"answer is {cell!r:.40}; give a text, a number or a list of them")
    return max(_COMPARISONS[name](text.strip(), str(answer).strip()) for answer in answers)


def with_whole_numbers(row: Any) -> Any:
    """Return the row with "4" as a further right answer beside any answer written like 4.0.

    pandas saves 4 as 4.0 in a column that also has a fraction, so both spellings are right. They go
    into the row, so that scores that were stored for only one of them become stale.
    """
    cell = row.get("answer") if isinstance(row, Mapping) else None
    answers = cell if isinstance(cell, list | tuple) else [cell]
    matches = (_WHOLE_NUMBER.fullmatch(str(answer).strip()) for answer in answers)
    whole_numbers = [match[1] for match in matches if match]
    return {**row, "answer": [*answers, *whole_numbers]} if whole_numbers else row


def built_in(name: str) -> Scorer:
    """Return the built-in scorer of this name, such as "exact". Raise ConfigError if unknown."""
    check.one_of("scorer", name, _COMPARISONS)
    return partial(_against_answers, name)


def by_metric_name(scorers: Scorers, default_name: str = "score") -> dict[str, Any]:
    """Return a scorer setting of any form as a dict from each metric's name to its scorer.

    A single scorer gets `default_name`, those in a list go by their own names, and None gives {}.
    """
    if scorers is None:
        return {}
    if isinstance(scorers, Mapping):
        return dict(scorers)
    if not isinstance(scorers, list | tuple):
        return {default_name: scorers}
    by_name = {}
    for scorer in scorers:
        name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", default_name)
        if name in by_name:
            raise ConfigError("two scorers have one name; give a mapping from names to scorers")
        by_name[name] = scorer
    return by_name


def points(subject: str, scorer: Callable[..., Any], *arguments: Any) -> float:
    """Call a scorer with the arguments, and return its result in points, from 0 to 100.

    If it raises, or its result is not from 0 to 1, raise a ConfigError that starts with `subject`.
    """
    try:
        value = scorer(*arguments)
    except Exception as error:  # the user's function may raise anything
        raise ConfigError(f"{subject} raised {error!r}; make it score any text") from error
    if not isinstance(value, Real | np.bool_) or not 0 <= float(value) <= 1:
        raise ConfigError(f"{subject} gave {value!r:.40}; return True, False or 0 to 1")
    return 100 * float(value)


def loaded(scorers: Scorers, base: Path) -> Scorers:
    """Return a config's scorer setting with each `module:function` replaced by that function.

    `base` is the config's folder. The names of built-in scorers stay as they are.
    """
    if isinstance(scorers, Mapping):
        return {name: loaded(scorer, base) for name, scorer in scorers.items()}
    if isinstance(scorers, list | tuple):
        return [loaded(scorer, base) for scorer in scorers]
    if isinstance(scorers, str) and ":" in scorers:
        return _import_function(scorers, base)
    return scorers


def _import_function(name: str, base: Path) -> Scorer:
    """Return the function named `module:function`, from a file in `base` or an installed module."""
    module, _, function = name.partition(":")
    path = base / f"{module.removesuffix('.py').replace('.', '/')}.py"
    try:
        namespace = runpy.run_path(str(path)) if path.is_file() else vars(import_module(module))
    except Exception as error:  # the user's module may raise anything
        raise ConfigError(
            f"cannot load the scorer {name!r}: {error!r}; put working code in {path}, or "
            "install the module"
        ) from None
    functions = {key: value for key, value in namespace.items() if callable(value)}
    check.one_of(f"function of {module}", function, functions)
    return functions[function]


def fingerprint(scorer: Callable[..., Any]) -> Any:
    """Return a JSON value that changes with a scorer's code, as stored scores then mean nothing.

    It is the scorer's source, with that of the helpers and constants that it uses from its own
    file. A built-in scorer, or one whose source cannot be found, goes by its name.
    """
    if isinstance(scorer, partial):
        is_built_in = scorer.func is _against_answers
        function = None if is_built_in else fingerprint(scorer.func)
        return [function, repr((scorer.args, scorer.keywords))]
    definition = scorer if inspect.isroutine(scorer) else type(scorer)
    try:
        source = inspect.getsource(definition)
        module_lines, _ = inspect.findsource(definition)
    except (OSError, TypeError):
        return definition.__qualname__
    helpers = _used_definitions(source, "".join(module_lines))
    return [source, *helpers] if helpers else source


def _used_definitions(source: str, module: str) -> list[str]:
    """Return the text of each top-level definition in `module` that `source` uses, in file order.

    Both arguments are Python source. Definitions that are used only through others count too.
    """
    definitions = [(node, _defined_names(node)) for node in ast.parse(module).body]
    try:
        pending = _global_names(textwrap.dedent(source))
    except SyntaxError:
        # The source of a lambda is the lines that it is on, which may be part of a statement.
        pending = set(re.findall(r"\w+", source))
    # The text of each definition that is used, by its first line's number.
    used: dict[int, str] = {}
    while pending:
        name = pending.pop()
        for node, names in definitions:
            if name in names and node.lineno not in used:
                used[node.lineno] = ast.get_source_segment(module, node) or ""
                pending |= _global_names(used[node.lineno])
    return [used[line] for line in sorted(used) if used[line] not in source]


def _defined_names(statement: ast.stmt) -> set[str]:
    """Return the names that a `def`, `class` or assignment binds. Other statements give none."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return set()
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return {node.id for target in targets for node in ast.walk(target) if type(node) is ast.Name}


def _global_names(source: str) -> set[str]:
    """Return the variable names that some Python source reads, except those of its parameters."""
    nodes = list(ast.walk(ast.parse(source)))
    read = {node.id for node in nodes if type(node) is ast.Name and type(node.ctx) is ast.Load}
    return read - {node.arg for node in nodes if type(node) is ast.arg}
