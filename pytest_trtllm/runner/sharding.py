"""Ordering tests, and dividing them among shards or CI jobs. The same tests always divide alike."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ..core.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Work:
    """One test. It `runs` unless it is sure to be skipped, and `compares` if a verdict is due."""

    name: str
    group: str
    backend: str
    gpus: int
    runs: bool = True
    compares: bool = True


@dataclass
class Job:
    tests: list[Work]
    seconds: float = 0.0

    @property
    def backend(self) -> str:
        return self.tests[0].backend

    @property
    def gpus(self) -> int:
        return max((test.gpus for test in self.tests if test.runs), default=0)

    @property
    def runs(self) -> bool:
        return any(test.runs for test in self.tests)

    @property
    def compares(self) -> bool:
        return any(test.compares for test in self.tests)

    def take(self, other: Job) -> None:
        self.tests += other.tests
        self.seconds += other.seconds


def start_order(
    widths: Mapping[str, int], durations: Mapping[str, float], *, accepting: bool = False
) -> list[str]:
    """Wide groups first, as narrow ones fill the gaps that they leave; then long before short.

    While accepting, narrow ones come first instead: they set the baselines.
    """
    known = [durations[group] for group in widths if group in durations]
    usual = fmean(known) if known else 0.0
    sign = 1 if accepting else -1
    return sorted(widths, key=lambda group: (sign * widths[group], -durations.get(group, usual)))


def shards(tests: Sequence[Work], durations: Mapping[str, float], count: int) -> list[Job]:
    """At most `count`, as a shard that could compare nothing would fail."""
    groups = _groups(tests, durations)
    found = _balanced([group for group in groups if group.compares], count) or [Job([])]
    for group in groups:
        if not group.compares:
            min(found, key=lambda job: job.seconds).take(group)
    return found


def matrix(tests: Sequence[Work], durations: Mapping[str, float], most: int | None) -> list[Job]:
    """A job for each group, or `most` jobs. Groups that may compare nothing join another's job."""
    groups = _groups(tests, durations)
    served = {group.backend for group in groups if group.compares}
    if not served:
        backends = " or ".join(sorted({test.backend for test in tests}))
        raise ConfigError(
            f"none of the {len(tests)} selected tests is sure to compare anything on {backends}; "
            "check the waivers, or choose the jobs' backend with --trtllm-backend"
        )
    hosts, guests = list[Job](), list[Job]()
    for group in groups:
        alone = group.compares or (group.runs and group.backend not in served)
        (hosts if alone else guests).append(group)
    jobs = _packed(hosts, most or len(hosts))
    for guest in guests:
        min(jobs, key=lambda job: _cost(job, guest)).take(guest)
    return sorted(jobs, key=lambda job: (-job.gpus, -job.seconds))


def _cost(job: Job, guest: Job) -> tuple[bool, int, float]:
    return job.backend != guest.backend, max(0, guest.gpus - job.gpus), job.seconds


def _groups(tests: Iterable[Work], durations: Mapping[str, float]) -> list[Job]:
    """The tests that share an engine, longest first. An unknown group takes the usual time."""
    found: dict[tuple[str, str], Job] = {}
    for test in sorted(tests, key=lambda test: (test.group, test.backend, test.name)):
        found.setdefault((test.group, test.backend), Job([])).tests.append(test)
    known = [durations[group] for group, _ in found if group in durations]
    usual = fmean(known) if known else None
    for (group, _), job in found.items():
        if job.runs:
            job.seconds = durations.get(group, usual or sum(test.runs for test in job.tests))
    return sorted(found.values(), key=lambda job: -job.seconds)


def _balanced(groups: Sequence[Job], count: int) -> list[Job]:
    jobs = [Job([]) for _ in range(min(count, len(groups)))]
    for group in sorted(groups, key=lambda job: -job.seconds):
        min(jobs, key=lambda job: (job.seconds, len(job.tests))).take(group)
    return jobs


def _packed(groups: Sequence[Job], most: int) -> list[Job]:
    """Narrow tests hold idle GPUs in a wide job, so widths mix only when `most` forces it."""
    by_kind: dict[tuple[str, int], list[Job]] = {}
    for group in groups:
        by_kind.setdefault((group.backend, group.gpus), []).append(group)
    kinds = [by_kind[key] for key in sorted(by_kind)]
    while len(kinds) > most:
        pairs = [i for i in range(len(kinds) - 1) if kinds[i][0].backend == kinds[i + 1][0].backend]
        if not pairs:
            raise ConfigError(
                f"the tests need {len(kinds)} backends, and a job has one; "
                f"raise --max-jobs from {most}, or choose one with --trtllm-backend"
            )
        narrowest = min(pairs, key=lambda i: kinds[i + 1][0].gpus)
        kinds[narrowest + 1].extend(kinds[narrowest])
        del kinds[narrowest]
    counts = [1] * len(kinds)
    seconds = [sum(group.seconds for group in kind) for kind in kinds]
    for _ in range(min(most, len(groups)) - len(kinds)):
        divisible = [i for i, kind in enumerate(kinds) if counts[i] < len(kind)]
        counts[max(divisible, key=lambda i: seconds[i] / counts[i])] += 1
    return [job for kind, n in zip(kinds, counts, strict=True) for job in _balanced(kind, n)]
