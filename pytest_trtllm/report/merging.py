"""Merges the results of several CI jobs or shards into one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from .results import RunResults
from .wording import short_list


def merge(jobs: Mapping[str, RunResults], unreadable: Sequence[str] = ()) -> RunResults:
    """Return one run with the results of all the jobs, which are keyed by their file names.

    It is complete only if every job is, and together they ran each planned test once on one build.
    `unreadable` has a message for each further job whose results are lost. The run's notes describe
    every problem.
    """
    planned = list(dict.fromkeys(name for job in jobs.values() for name in job.planned))
    merged = RunResults(planned=planned)
    for job in jobs.values():
        # An empty shard's one result says only that it was empty.
        merged.results += [
            result for result in job.results if result.case or result.status != "skipped"
        ]
        merged.loads += job.loads
        merged.notes += job.shown_notes
        for group, seconds in job.durations.items():
            merged.durations[group] = round(merged.durations.get(group, 0) + seconds, 3)
    merged.started = min(
        (job.started for job in jobs.values() if job.started), default=RunResults.starting().started
    )
    merged.limits = next((job.limits for job in jobs.values() if job.limits), {})
    problems = [
        *unreadable,
        *_job_problems(jobs),
        *_coverage_problems(jobs, planned),
        *_build_problems(jobs),
    ]
    merged.notes = list(dict.fromkeys((*merged.notes, *problems)))
    merged.complete = not problems
    return merged


def _job_problems(jobs: Mapping[str, RunResults]) -> Iterator[str]:
    """Yield a message for each job that is incomplete, or has other limits or planned tests."""
    first = next((source for source, job in jobs.items() if job.planned), "")
    for source, job in jobs.items():
        if not job.complete:
            yield f"Incomplete: {source} is of a run that was cut short; run that job again."
        elif not job.planned:
            yield f"Incomplete: {source} is of a run that reached no test; see that job's log."
        if not first:
            continue
        if job.limits != jobs[first].limits:
            yield (
                f"Different limits: {first} and {source} were not judged alike. "
                "Merge the results that the runs wrote."
            )
        unshared_tests = set(job.planned) ^ set(jobs[first].planned)
        if job.planned and unshared_tests:
            yield (
                f"Different selections: only one of {first} and {source} planned "
                f"{short_list(sorted(unshared_tests))}. Merge the jobs of one matrix."
            )


def _build_problems(jobs: Mapping[str, RunResults]) -> Iterator[str]:
    """Yield a message wherever two jobs ran one backend with different versions of a package.

    That happens when an earlier run's results were left in a folder.
    """
    first_seen: dict[tuple[str, ...], tuple[str, str]] = {}
    for source, job in jobs.items():
        for result in job.results:
            versions = result.provenance.get("versions")
            if not isinstance(versions, Mapping):
                continue
            for package, full_version in versions.items():
                # Nodes with other GPUs may need another build of one release, as 2.8.0+cu129 is.
                version = str(full_version).partition("+")[0]
                key = result.backend, str(result.provenance.get("server")), package
                first_source, first_version = first_seen.setdefault(key, (source, version))
                if first_version != version and first_source != source:
                    yield (
                        f"Different builds: {first_source} ran {package} {first_version}, and "
                        f"{source} ran {version}. Remove the results of earlier runs, or run those "
                        "jobs again."
                    )


def _coverage_problems(jobs: Mapping[str, RunResults], planned: Sequence[str]) -> Iterator[str]:
    """Yield messages that name the planned tests that no job ran, or that several jobs ran."""
    sources_by_test: dict[str, list[str]] = {name: [] for name in planned}
    for source, job in jobs.items():
        for name in {result.case for result in job.results} & sources_by_test.keys():
            sources_by_test[name].append(source)
    missing = [name for name, sources in sources_by_test.items() if not sources]
    if missing:
        yield (
            f"Missing: no job has a result for {len(missing)} of {len(planned)} tests: "
            f"{short_list(missing)}. Run their jobs, and give every job's results."
        )
    duplicates_by_jobs: dict[str, list[str]] = {}
    for name, sources in sources_by_test.items():
        if len(sources) > 1:
            duplicates_by_jobs.setdefault(" and ".join(sources), []).append(name)
    for job_names, names in duplicates_by_jobs.items():
        yield (
            f"Duplicated: {job_names} each ran {short_list(names)}. "
            "Remove the results of earlier runs."
        )
