"""Applying a test list and a waives file: selecting tests, waiving them, and enforcing their
timeouts.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from datetime import datetime, timezone
from functools import cached_property
from typing import Any

import pytest

from ..core.deployment import Gpu
from ..core.errors import ConfigError, EngineError
from ..core.timers import time_limit
from ..core.validation import nearest
from ..formats.lists import WAIVERS, ListLine, read_list
from ..store.bundled import bundled
from .state import PLANNED, State

# On a test item: the line that waives it, and its TIMEOUT in minutes.
WAIVER = pytest.StashKey[ListLine]()
MINUTES = pytest.StashKey[int]()
# How many lines that match no test are reported with a suggestion.
_MAX_SUGGESTIONS = 10


def apply_lists(state: State, items: Sequence[pytest.Item]) -> list[pytest.Item]:
    """Return the items that the test list selects, or all of them if there is no list.

    Waivers and timeouts from the test list and the waives file are attached to the items on the
    way.
    """
    test_list, waives = state.option("test_list"), state.option("waives")
    if not test_list and not waives:
        return list(items)
    state.config.pluginmanager.register(Waivers(), "trtllm-waivers")
    matcher = _LineMatcher(state)
    if test_list:
        selected = matcher.select(read_list(test_list))
        if not selected:
            raise ConfigError(
                f"{test_list} names no test for this machine; add a line, or name the "
                "machine with --trtllm-platform"
            )
        items = [item for item in items if item in selected]
    if waives:
        matcher.waive(read_list(waives))
    return list(items)


class _LineMatcher:
    """Finds the collected tests that the lines of a test list or a waives file name."""

    def __init__(self, state: State) -> None:
        self.state = state
        # Deselected tests count too: a line for a test that -m or -k left out is not a typo.
        self.items_by_name: dict[str, list[pytest.Item]] = {}
        for item in state.collected:
            for name in set(_names_of(item)):
                self.items_by_name.setdefault(name, []).append(item)

    def select(self, lines: Sequence[ListLine]) -> set[pytest.Item]:
        """Return the tests that a test list's lines name, with their waivers and timeouts attached.

        A line that matches no test is a ConfigError, as the run would otherwise pass without it.
        """
        matches = self._matches(lines)
        unmatched = [line for line, items in matches if not items]
        if unmatched:
            messages = [self._describe_unmatched(line) for line in unmatched[:_MAX_SUGGESTIONS]]
            if len(unmatched) > _MAX_SUGGESTIONS:
                messages.append(f"So do {len(unmatched) - _MAX_SUGGESTIONS} more lines.")
            messages.append("Correct or remove each such line.")
            raise ConfigError("\n".join(messages))
        for line, items in matches:
            self._attach(line, items)
        return {item for _, items in matches for item in items}

    def waive(self, lines: Sequence[ListLine]) -> None:
        """Attach the waivers and timeouts of a waives file to the tests that its lines name.

        A line that matches no test, or has no marker, only adds a note to the run's summary.
        """
        for line, items in self._matches(lines):
            if not items:
                suggest = len(self.state.notes) < _MAX_SUGGESTIONS
                self.state.notes.append(self._describe_unmatched(line, suggest))
            elif not line.marker:
                self.state.notes.append(
                    f"{line.place}: {line.target} is not waived; add SKIP or XFAIL and a (reason)."
                )
            self._attach(line, items)

    def _attach(self, line: ListLine, items: Sequence[pytest.Item]) -> None:
        """Store the line's timeout or waiver on each item. An expired waiver only adds a note."""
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

    def _matches(self, lines: Sequence[ListLine]) -> list[tuple[ListLine, list[pytest.Item]]]:
        """Return each line with the tests that it names, leaving out lines for other platforms."""
        return [
            (line, _apply_filters(line, self.items_by_name.get(line.target, [])))
            for line in lines
            if not line.platform or matches_platform(line.platform, self._platform_names)
        ]

    @cached_property
    def _platform_names(self) -> set[str]:
        """This machine's platform names: those of --trtllm-platform, or else those of its GPUs."""
        if option := self.state.option("platform"):
            return set(option.split(","))
        return platforms_of(self.state.session.pool.gpus)

    def _describe_unmatched(self, line: ListLine, suggest: bool = True) -> str:
        """Return the message for a line that matches no test, naming a close one if `suggest`."""
        if line.target in self.items_by_name:
            return f"{line.place}: its -k or -m matches no test of {line.target}."
        message = f"{line.place}: {line.target} matches no collected test."
        if suggest and (closest := nearest(line.target, self.items_by_name)):
            message += f" Did you mean {closest}?"
        return message


def matches_platform(platform: str, names: Iterable[str]) -> bool:
    """Return whether a line's platform is one of a machine's names, ignoring case and punctuation.

    As in TensorRT-LLM, the part of a name before its first dash counts too, so the machine
    `DGX_H100-4_GPUs` is also the platform `DGX_H100`.
    """
    spellings = [spelling for name in names for spelling in (name, name.partition("-")[0])]
    return "".join(_words(platform)) in {"".join(_words(spelling)) for spelling in spellings}


def platforms_of(gpus: Iterable[Gpu]) -> set[str]:
    """Return the platform names that these GPUs answer to, in lower case and without punctuation.

    They are the architecture, such as `sm90`, and each run of consecutive words in a GPU's name.
    Only whole words count, so that an H200 is not taken for an H20.
    """
    names = set()
    for gpu in gpus:
        words = _words(gpu.name)
        names.add(f"sm{gpu.sm}")
        names |= {
            "".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)
        }
    return names


def _words(name: str) -> list[str]:
    """Return the runs of letters and digits in a name, in lower case."""
    return re.findall(r"[^\W_]+", name.lower())


def _names_of(item: pytest.Item) -> Iterator[str]:
    """Yield every name by which a list may refer to this test, possibly with repeats.

    Those are its ids, its group, and the function, class, file and folders that contain it.
    """
    ids = [item.nodeid]
    if planned := item.stash.get(PLANNED, None):
        ids.append(planned.name)
        yield planned.group
        if planned.name != item.nodeid and item.path.parent == bundled("suites"):
            # The node ids of the bundled suites depend on where the package is installed.
            ids.append(f"suites/{item.path.name}::{item.name}")
    for test_id in ids:
        yield test_id
        without_parameters = test_id.partition("[")[0]
        yield from (
            without_parameters[: end.start()] for end in re.finditer("/|::|$", without_parameters)
        )


def _apply_filters(line: ListLine, items: list[pytest.Item]) -> list[pytest.Item]:
    """Return the items that satisfy the line's -k and -m expressions, if it has any."""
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
    """Return the function with which pytest evaluates each name in a -m expression for this item.

    pytest's own matcher is not used, because it changes between releases.
    """

    def marked(name: str, /, **keywords: object) -> bool:
        """Return whether the item has a mark of this name with all of these keyword arguments."""
        return any(keywords.items() <= mark.kwargs.items() for mark in item.iter_markers(name))

    return marked


class Waivers:
    """The pytest hooks that enforce waivers and timeouts while the tests run."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Mark a waived test as an expected failure, and with a SKIP waiver end it before
        it runs.
        """
        if line := item.stash.get(WAIVER, None):
            item.add_marker(pytest.mark.xfail(reason=str(line.reason), strict=False))
            if line.marker == "SKIP":
                pytest.xfail("not run")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Give the report of a waived test the waiver's reason as its xfail reason."""
        report = yield
        if WAIVER in item.stash and hasattr(report, "wasxfail"):
            report.wasxfail = item.stash[WAIVER].reason
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Run the test, and stop it with an EngineError if it outlasts the TIMEOUT of its line."""
        if MINUTES not in item.stash:
            return (yield)
        minutes = item.stash[MINUTES]
        timed_out = EngineError(
            f"the test was stopped at its TIMEOUT of {minutes} min; "
            "if it is only slow, raise that in the list"
        )
        with time_limit(60 * minutes, timed_out):
            return (yield)
