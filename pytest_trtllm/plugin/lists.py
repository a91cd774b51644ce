"""Applying a test list and a waives file to the collected tests, and as they run."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from datetime import datetime, timezone
from functools import cached_property
from typing import Any, NoReturn

import pytest

from ..core.deployment import Gpu
from ..core.errors import ConfigError, EngineError
from ..core.validation import nearest
from ..formats.lists import WAIVERS, Line, read_list
from ..store.bundled import bundled
from .state import PLANNED, State

WAIVER = pytest.StashKey[Line]()
MINUTES = pytest.StashKey[int]()
_SHOWN = 10


def listed(state: State, items: Sequence[pytest.Item]) -> list[pytest.Item]:
    """The tests that the list names, if there is one, each with its waiver and time limit."""
    test_list, waives = state.option("test_list"), state.option("waives")
    if not test_list and not waives:
        return list(items)
    state.config.pluginmanager.register(Waivers(), "trtllm-waivers")
    lists = _Lists(state)
    if test_list:
        named = lists.select(read_list(test_list))
        if not named:
            raise ConfigError(
                f"{test_list} names no test for this machine; add a line, or name the "
                "machine with --trtllm-platform"
            )
        items = [item for item in items if item in named]
    if waives:
        lists.waive(read_list(waives))
    return list(items)


class _Lists:
    def __init__(self, state: State) -> None:
        self.state = state
        # A line for a test that -m or -k has just left out is no typo.
        self.index: dict[str, list[pytest.Item]] = {}
        for item in state.collected:
            for target in set(_targets(item)):
                self.index.setdefault(target, []).append(item)

    def select(self, lines: Sequence[Line]) -> set[pytest.Item]:
        """A mistyped line is an error, as the run would otherwise pass without that test."""
        found = self._matches(lines)
        if typos := [line for line, items in found if not items]:
            told = [self._unmatched(line) for line in typos[:_SHOWN]]
            more = [f"So do {len(typos) - _SHOWN} more lines."] if typos[_SHOWN:] else []
            raise ConfigError("\n".join((*told, *more, "Correct or remove each such line.")))
        for line, items in found:
            self._mark(line, items)
        return {item for _, items in found for item in items}

    def waive(self, lines: Sequence[Line]) -> None:
        for line, items in self._matches(lines):
            if not items:
                self.state.notes.append(self._unmatched(line, len(self.state.notes) < _SHOWN))
            elif not line.marker:
                self.state.notes.append(
                    f"{line.place}: {line.target} is not waived; add SKIP or XFAIL and a (reason)."
                )
            self._mark(line, items)

    def _mark(self, line: Line, items: Sequence[pytest.Item]) -> None:
        if items and line.expires and line.expires < datetime.now(timezone.utc).date():
            self.state.notes.append(
                f"{line.place}: the waiver of {line.target} expired on {line.expires}, so it no "
                "longer applies; remove or renew it."
            )
            return
        for item in items:
            if line.minutes:
                item.stash[MINUTES] = line.minutes
            elif line.marker in WAIVERS:
                item.stash[WAIVER] = line

    def _matches(self, lines: Sequence[Line]) -> list[tuple[Line, list[pytest.Item]]]:
        return [
            (line, _filtered(line, self.index.get(line.target, [])))
            for line in lines
            if not line.platform or is_among(line.platform, self._platform)
        ]

    @cached_property
    def _platform(self) -> set[str]:
        given = self.state.option("platform")
        return set(given.split(",")) if given else platforms_of(self.state.session.pool.gpus)

    def _unmatched(self, line: Line, suggest: bool = True) -> str:
        if line.target in self.index:
            return f"{line.place}: its -k or -m matches no test of {line.target}."
        near = suggest and nearest(line.target, self.index)
        hint = f" Did you mean {near}?" if near else ""
        return f"{line.place}: {line.target} matches no collected test.{hint}"


def is_among(platform: str, names: Iterable[str]) -> bool:
    """As in TensorRT-LLM, the machine `DGX_H100-4_GPUs` is also the platform `DGX_H100`."""
    known = {"".join(_words(part)) for name in names for part in (name, name.partition("-")[0])}
    return "".join(_words(platform)) in known


def platforms_of(gpus: Iterable[Gpu]) -> set[str]:
    """`sm90`, and each run of whole words in a GPU's name, so that an H200 is no H20."""
    names = set()
    for gpu in gpus:
        words = _words(gpu.name)
        names.add(f"sm{gpu.sm}")
        names |= {"".join(words[a:b]) for b in range(len(words) + 1) for a in range(b)}
    return names


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _targets(item: pytest.Item) -> Iterator[str]:
    """Everything that names this test: its ids, its group, and what it lies in."""
    ids = [item.nodeid]
    if planned := item.stash.get(PLANNED, None):
        ids.append(planned.name)
        yield planned.group
        if planned.name != item.nodeid and item.path.parent == bundled("suites"):
            # Their node ids depend on where we are installed.
            ids.append(f"suites/{item.path.name}::{item.name}")
    for whole in ids:
        yield whole
        plain = whole.partition("[")[0]
        yield from (plain[: end.start()] for end in re.finditer("/|::|$", plain))


def _filtered(line: Line, items: list[pytest.Item]) -> list[pytest.Item]:
    if not line.keywords and not line.marks:
        return items
    # pytest has no public way to evaluate these, and a copy of its grammar would drift from it.
    from _pytest.mark import KeywordMatcher
    from _pytest.mark.expression import Expression

    filters = (line.keywords, KeywordMatcher.from_item), (line.marks, _mark_matcher)
    for text, matcher in filters:
        if text:
            try:
                expression = Expression.compile(text)
                items = [item for item in items if expression.evaluate(matcher(item))]
            except Exception as error:  # its kind differs between pytest 8 and 9
                raise ConfigError(
                    f"{line.place}: {text!r} is not an expression for -k or -m ({error}); fix it"
                ) from None
    return items


def _mark_matcher(item: pytest.Item) -> Callable[..., bool]:
    """Our own, as pytest's changes between releases."""

    def marked(name: str, /, **wanted: object) -> bool:
        return any(wanted.items() <= mark.kwargs.items() for mark in item.iter_markers(name))

    return marked


class _Overdue(BaseException):
    """Not an Exception, so that nothing on its way out takes it for an error to recover from."""


def _interrupt(*_: object) -> NoReturn:
    raise _Overdue


class Waivers:
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if line := item.stash.get(WAIVER, None):
            item.add_marker(pytest.mark.xfail(reason=str(line.reason), strict=False))
            if line.marker == "SKIP":
                pytest.xfail("not run")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if WAIVER in item.stash and hasattr(report, "wasxfail"):
            report.wasxfail = item.stash[WAIVER].reason
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if MINUTES not in item.stash:
            return (yield)
        handler = signal.signal(signal.SIGALRM, _interrupt)
        timer = signal.setitimer(signal.ITIMER_REAL, 60 * item.stash[MINUTES])
        try:
            return (yield)
        except _Overdue:
            raise EngineError(
                f"the test was stopped at its TIMEOUT of {item.stash[MINUTES]} min; "
                "if it is only slow, raise that in the list"
            ) from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)
