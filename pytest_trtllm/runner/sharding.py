"""Ordering tests, and dividing them among shards or CI jobs. The same tests always divide alike."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ..core.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ScheduledTest:
    """What scheduling needs to know of one test. `group` names the tests that share its engine.

    It `runs` unless it is certain to be skipped, and `compares` if it is expected to give a
    verdict.
    """

    name: str
    group: str
    backend: str
    gpus: int
    runs: bool = True
    compares: bool = True


@dataclass
class Job:
    """Tests that run together in one shard or CI job, and their expected duration in `seconds`."""

    tests: list[ScheduledTest]
    seconds: float = 0.0

    @property
    def backend(self) -> str:
        """The backend that the job needs, which is that of its first test."""
        return self.tests[0].backend

    @property
    def gpus(self) -> int:
        """The most GPUs that any of the job's tests needs, not counting skipped tests."""
        return max((test.gpus for test in self.tests if test.runs), default=0)

    @property
    def runs(self) -> bool:
        """Whether at least one of the job's tests will run and not be skipped."""
        return any(test.runs for test in self.tests)

    @property
    def compares(self) -> bool:
        """Whether at least one of the job's tests is expected to give a verdict."""
        return any(test.compares for test in self.tests)

    def take(self, other: Job) -> None:
        """Add another job's tests and duration to this one."""
        self.tests += other.tests
        self.seconds += other.seconds


def start_order(
    widths: Mapping[str, int], durations: Mapping[str, float], *, accepting: bool = False
) -> list[str]:
    """Return the groups of tests in the order to start them, given each one's GPUs and seconds.

    Groups with more GPUs come first, as narrow ones fill the gaps that they leave; then long before
    short. While accepting, narrow ones come first instead, as they set the baselines.
    """
    known = [durations[group] for group in widths if group in durations]
    mean_seconds = fmean(known) if known else 0.0

    def position(group: str) -> tuple[int, float]:
        """Return the group's sort key: its number of GPUs first, then its duration."""
        width = widths[group] if accepting else -widths[group]
        return width, -durations.get(group, mean_seconds)

    return sorted(widths, key=position)


def shards(tests: Sequence[ScheduledTest], durations: Mapping[str, float], count: int) -> list[Job]:
    """Divide the tests into `count` shards of similar duration, keeping each engine's together.

    There may be fewer, as a shard that could compare nothing would fail.
    """
    groups = _groups(tests, durations)
    jobs = _balanced([group for group in groups if group.compares], count) or [Job([])]
    for group in groups:
        if not group.compares:
            min(jobs, key=lambda job: job.seconds).take(group)
    return jobs


def matrix(
    tests: Sequence[ScheduledTest], durations: Mapping[str, float], most: int | None
) -> list[Job]:
    """Divide the tests into CI jobs: one for each engine, or `most` jobs if that is fewer.

    Tests that may give no verdict join another job. The jobs with most GPUs come first.
    """
    groups = _groups(tests, durations)
    compared_backends = {group.backend for group in groups if group.compares}
    if not compared_backends:
        backends = " or ".join(sorted({test.backend for test in tests}))
        raise ConfigError(
            f"none of the {len(tests)} selected tests is sure to compare anything on {backends}; "
            "check the waivers, or choose the jobs' backend with --trtllm-backend"
        )
    standalone, guests = list[Job](), list[Job]()
    for group in groups:
        if group.compares or (group.runs and group.backend not in compared_backends):
            standalone.append(group)
        else:
            guests.append(group)
    jobs = _packed(standalone, most or len(standalone))
    for guest in guests:
        min(jobs, key=lambda job: _joining_cost(job, guest)).take(guest)
    return sorted(jobs, key=lambda job: (-job.gpus, -job.seconds))


def _joining_cost(job: Job, guest: Job) -> tuple[bool, int, float]:
    """Return a sort key for how badly `guest` fits into `job`, which is lowest for the best fit.

    The same backend counts most, then needing no more GPUs, then a short job.
    """
    return job.backend != guest.backend, max(0, guest.gpus - job.gpus), job.seconds


def _groups(tests: Iterable[ScheduledTest], durations: Mapping[str, float]) -> list[Job]:
    """Return one job for each set of tests that share an engine, the longest first.

    A group with no stored duration is given the mean of the others, or else a second for each test.
    """
    jobs: dict[tuple[str, str], Job] = {}
    for test in sorted(tests, key=lambda test: (test.group, test.backend, test.name)):
        jobs.setdefault((test.group, test.backend), Job([])).tests.append(test)
    known = [durations[group] for group, _ in jobs if group in durations]
    mean_seconds = fmean(known) if known else None
    for (group, _), job in jobs.items():
        if job.runs:
            estimate = mean_seconds or sum(test.runs for test in job.tests)
            job.seconds = durations.get(group, estimate)
    return sorted(jobs.values(), key=lambda job: -job.seconds)


def _balanced(groups: Sequence[Job], count: int) -> list[Job]:
    """Merge the groups into at most `count` jobs of similar duration."""
    jobs = [Job([]) for _ in range(min(count, len(groups)))]
    for group in sorted(groups, key=lambda job: -job.seconds):
        min(jobs, key=lambda job: (job.seconds, len(job.tests))).take(group)
    return jobs


def _packed(groups: Sequence[Job], most: int) -> list[Job]:
    """Merge the groups into at most `most` jobs, each of one backend.

    Narrow tests leave GPUs idle in a wide job, so GPU counts mix only when `most` forces it.
    """
    by_kind: dict[tuple[str, int], list[Job]] = {}
    for group in groups:
        by_kind.setdefault((group.backend, group.gpus), []).append(group)
    kinds = [by_kind[key] for key in sorted(by_kind)]
    # With too many kinds, merge one into the next wider kind of the same backend.
    while len(kinds) > most:
        mergeable = [
            i for i in range(len(kinds) - 1) if kinds[i][0].backend == kinds[i + 1][0].backend
        ]
        if not mergeable:
            raise ConfigError(
                f"the tests need {len(kinds)} backends, and a job has one; "
                f"raise --max-jobs from {most}, or choose one with --trtllm-backend"
            )
        narrowest = min(mergeable, key=lambda i: kinds[i + 1][0].gpus)
        kinds[narrowest + 1].extend(kinds[narrowest])
        del kinds[narrowest]
    # Give each job that is left to the kind whose jobs would take longest.
    counts = [1] * len(kinds)
    seconds = [sum(group.seconds for group in kind) for kind in kinds]
    for _ in range(min(most, len(groups)) - len(kinds)):
        divisible = [i for i, kind in enumerate(kinds) if counts[i] < len(kind)]
        counts[max(divisible, key=lambda i: seconds[i] / counts[i])] += 1
    return [
        job for kind, count in zip(kinds, counts, strict=True) for job in _balanced(kind, count)
    ]
