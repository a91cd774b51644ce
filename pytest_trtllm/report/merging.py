"""The results of several jobs as one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from .results import NOT_ASKED, Run
from .wording import some


def merge(jobs: Mapping[str, Run], lost: Sequence[str] = ()) -> Run:
    """It is complete if every job is, and together they ran one selection once on one build.

    `lost` says why other jobs' results could not be read. The notes tell each fault.
    """
    merged = Run(planned=list(dict.fromkeys(name for j in jobs.values() for name in j.planned)))
    for job in jobs.values():
        # An empty shard's one result says only that it was empty.
        merged.results += [r for r in job.results if r.case or r.status != "skipped"]
        merged.loads += job.loads
        merged.notes += [note for note in job.notes if note != NOT_ASKED]
        for group, seconds in job.durations.items():
            merged.durations[group] = round(merged.durations.get(group, 0) + seconds, 3)
    merged.started = min(
        (job.started for job in jobs.values() if job.started), default=Run.starting().started
    )
    merged.limits = next((job.limits for job in jobs.values() if job.limits), {})
    faults = [*lost, *_job_faults(jobs), *_test_faults(jobs, merged.planned), *_build_faults(jobs)]
    merged.notes = list(dict.fromkeys((*merged.notes, *faults)))
    merged.complete = not faults
    return merged


def _job_faults(jobs: Mapping[str, Run]) -> Iterator[str]:
    first = next((source for source, job in jobs.items() if job.planned), "")
    for source, job in jobs.items():
        if not job.complete:
            yield f"Incomplete: {source} is of a run that was cut short; run that job again."
        elif not job.planned:
            yield f"Incomplete: {source} is of a run that reached no test; see that job's log."
        if first and job.limits != jobs[first].limits:
            yield (
                f"Different limits: {first} and {source} were not judged alike. "
                "Merge the results that the runs wrote."
            )
        if job.planned and (odd := set(job.planned) ^ set(jobs[first].planned)):
            yield (
                f"Different selections: only one of {first} and {source} planned "
                f"{some(sorted(odd))}. Merge the jobs of one matrix."
            )


def _build_faults(jobs: Mapping[str, Run]) -> Iterator[str]:
    """Name the jobs that ran other versions, as an earlier run's results left in a folder do."""
    first_seen: dict[tuple[str, ...], tuple[str, str]] = {}
    for source, job in jobs.items():
        for result in job.results:
            versions = result.provenance.get("versions")
            for package, full in versions.items() if isinstance(versions, Mapping) else ():
                # Nodes with other GPUs may need another build of one release, as 2.8.0+cu129 is.
                version = str(full).partition("+")[0]
                key = result.backend, str(result.provenance.get("server")), package
                other_source, other = first_seen.setdefault(key, (source, version))
                if other != version and other_source != source:
                    yield (
                        f"Different builds: {other_source} ran {package} {other}, and {source} ran "
                        f"{version}. Remove the results of earlier runs, or run those jobs again."
                    )


def _test_faults(jobs: Mapping[str, Run], planned: Sequence[str]) -> Iterator[str]:
    sources: dict[str, list[str]] = {name: [] for name in planned}
    for source, job in jobs.items():
        for name in {result.case for result in job.results} & sources.keys():
            sources[name].append(source)
    if missing := [name for name, found in sources.items() if not found]:
        yield (
            f"Missing: no job has a result for {len(missing)} of {len(planned)} tests: "
            f"{some(missing)}. Run their jobs, and give every job's results."
        )
    repeated: dict[str, list[str]] = {}
    for name, found in sources.items():
        if len(found) > 1:
            repeated.setdefault(" and ".join(found), []).append(name)
    for where, names in repeated.items():
        yield f"Duplicated: {where} each ran {some(names)}. Remove the results of earlier runs."
