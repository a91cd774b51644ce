"""Turning config rows and markers into tests. Nothing is loaded or fetched."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.capabilities import DEFAULT_BACKEND, SERVER_BACKEND, capabilities_of, check_backend
from ..core.errors import ConfigError, TrtllmError
from ..core.frozen import digest
from ..core.spec import LLMSpec, short_name
from ..core.verdict import Finding
from ..formats.checkpoints import with_checkpoint
from ..formats.config import ConfigRow
from ..formats.model_config import read_weights
from ..formats.model_kinds import read_pooling
from ..formats.specs import build_spec
from ..formats.text import prefix_errors
from ..report.redaction import without_secrets
from ..store.files import safe_name
from ..store.models import Models
from ..tasks import suites
from ..tasks.task import Task
from . import counterparts
from .disclosures import suite_changes
from .provenance import flattened

# Baselines are named by what this leaves, so it cannot follow the reports' rules for secrets.
_CREDENTIALS = re.compile(r"(?<=://)[^\s/]*@|(token|key|secret|password)[= ][^\s&]+", re.I)
_LONGEST_OPTIONS_NAME = 60


@dataclass(frozen=True)
class Case:
    """One test as the config or its markers describe it: an engine's spec, and perhaps a task.

    - `backends`, if there are any, are the only ones that can run it.
    - `suite` and `task` are None for a user's own test.
    - `name` is the id in the test's brackets.
    - `server` is the id of its server, even in a run whose backend leaves that out of the spec.
    - `implied` says that nobody asked for it. It is skipped if its checkpoint is no export,
      or if it is an audit that cannot run.
    - `row_name` is the name that the user gave its row.
    - `options_name` is a readable stand-in for the digest of its options.
    - `names_quantization` says that its row gave the quantisation, and not only the checkpoint.
    - `changes` say what the task changed in the row's own spec, for its verdict.
    """

    spec: LLMSpec
    backends: Sequence[str] = ()
    suite: str | None = None
    task: Task | None = None
    name: str = ""
    server: str | None = None
    implied: bool = False
    row_name: str | None = None
    options_name: str = ""
    names_quantization: bool = False
    changes: Sequence[Finding] = ()

    @property
    def specs(self) -> list[LLMSpec]:
        """The spec of every engine that this test is known to use, with its own first."""
        counterpart = self.task.counterpart if self.task else None
        return [self.spec, counterpart] if counterpart else [self.spec]

    @property
    def group(self) -> str:
        """A name for the tests that share this one's engine, which is the same on every machine."""
        label = self.row_name or self.spec.label.removesuffix(f"-{self.spec.server_id}")
        return safe_name(f"{self.spec.name}-{label}")

    @property
    def title(self) -> str:
        """The name of this test's configuration in reports, with its options in readable form.

        Test ids keep the digest of the options instead. A readable name depends on the model's
        other rows, so an id made from it would change when a row is added, and break lists of tests
        and waivers.
        """
        if self.row_name:
            return self.row_name
        label, options_digest = self.spec.label, self.spec.options_digest
        if self.spec.checkpoint and not self.names_quantization:
            # The checkpoint's name stands for its format, and mostly repeats it.
            label = replace(self.spec, quantization=None).label
        if self.spec.checkpoint and self.task and not self.task.needs_engine:
            # A check of the files has no dtype.
            checkpoint = short_name(self.spec.checkpoint)
            label = label.replace(f"{checkpoint}-auto", checkpoint, 1)
        if options_digest and self.options_name:
            return label.replace(options_digest, self.options_name)
        return label

    @property
    def weights(self) -> str:
        """A name for the model and checkpoint, equal for all tests that may share a baseline."""
        return safe_name(f"{self.spec.name}-{self.spec.weights_name}")


def server_id(url: str | None, command: Sequence[str]) -> str | None:
    """Return a short digest of a server's URL or start command, or None if there is neither.

    It stays the same when a password or key changes.
    """
    written = _CREDENTIALS.sub("", url or " ".join(command)).rstrip("/")
    return digest(written, 6) if written else None


def with_server_ids(cases: Sequence[Case]) -> list[Case]:
    """Return the cases, with a server id in each spec whose label several servers share."""
    servers = defaultdict[str, set[str]](set)
    for case in cases:
        if case.server:
            servers[case.group].add(case.server)
    return [
        replace(case, spec=replace(case.spec, server_id=case.server))
        if case.server and len(servers[case.group]) > 1
        else case
        for case in cases
    ]


def _with_options_named(cases: Sequence[Case]) -> list[Case]:
    """Return the cases, each with a readable name for its engine options.

    That is the name of the options' file, or else the options that not all of the model's rows
    share. Two rows that would then read the same get no name, and so keep their digests.
    """
    options_by_case = [
        dict(flattened(without_secrets(case.spec.limits_and_options))) for case in cases
    ]
    shared_by_model: dict[str, dict[str, Any]] = {}
    for case, options in zip(cases, options_by_case, strict=True):
        shared = shared_by_model.get(case.spec.name, options)
        shared_by_model[case.spec.name] = {
            name: value for name, value in shared.items() if options.get(name) == value
        }
    named_cases = []
    digests_by_title = defaultdict[tuple[str, str], set[str | None]](set)
    for case, options in zip(cases, options_by_case, strict=True):
        name = case.options_name or _describe_options(options, shared_by_model[case.spec.name])
        named = replace(case, options_name=name)
        named_cases.append(named)
        digests_by_title[case.spec.name, named.title].add(case.spec.options_digest)
    ambiguous = {title for title, digests in digests_by_title.items() if len(digests) > 1}
    return [
        replace(case, options_name="") if (case.spec.name, case.title) in ambiguous else case
        for case in named_cases
    ]


def _describe_options(options: Mapping[str, Any], shared: Mapping[str, Any]) -> str:
    """Return "a=1,b=2" for the options that are not `shared`, or for all of them if all are."""
    distinctive = {name: value for name, value in options.items() if name not in shared} or options
    words = ",".join(f"{name.rpartition('.')[2]}={value}" for name, value in distinctive.items())
    return words[:_LONGEST_OPTIONS_NAME]


def _without_repeated_file_checks(cases: Sequence[Case]) -> list[Case]:
    """Return the cases, with each that needs no engine only once for its checkpoint."""
    distinct: dict[object, Case] = {}
    for index, case in enumerate(cases):
        needs_engine = case.task and case.task.needs_engine
        distinct[index if needs_engine else (case.spec.key, case.task)] = case
    return list(distinct.values())


def _with_unique_names(cases: Sequence[Case]) -> list[Case]:
    """Return the cases, with -2, -3 and so on added to a name that repeats within a suite."""
    counts: Counter[tuple[str | None, str]] = Counter()
    unique = []
    for case in cases:
        counts[case.suite, case.name] += 1
        count = counts[case.suite, case.name]
        unique.append(replace(case, name=f"{case.name}-{count}") if count > 1 else case)
    return unique


def _suite_case(row_case: Case, suite: str, task: Task, *, implied: bool) -> Case:
    """Return the named test that runs one of a suite's tasks on a row's configuration."""
    case = replace(
        row_case, spec=task.spec_for(row_case.spec), suite=suite, task=task, implied=implied
    )
    if task.needs_engine:
        case = replace(case, changes=tuple(suite_changes(row_case.spec, case.spec)))
    else:
        case = replace(case, backends=(), server=None, row_name=None)
    variant = task.name.removeprefix(suite).strip("-_")
    if suites.ALIASES.get(variant) == suite:
        variant = ""
    name_parts = [case.group, safe_name(variant) if variant else ""]
    return replace(case, name="-".join(filter(None, name_parts)))


class Planner:
    """Makes tests of config rows. `backend` and `url` are those from the command line, if any."""

    def __init__(self, models: Models, backend: str | None = None, url: str | None = None) -> None:
        self.models = models
        self.backend = SERVER_BACKEND if url and not backend else backend
        self.url = url
        self._tasks: dict[Any, list[Task]] = {}
        if self.backend:
            check_backend(self.backend)

    def case(self, row: ConfigRow) -> Case:
        """Return a test with the row's own spec, and as yet no suite or task."""
        with prefix_errors(row.place):
            fields, backends = dict(row.fields), list(row.backends)
            # The backend that the row itself insists on, by name or by having a server.
            pinned = fields.pop("backend", None)
            if not pinned and (fields.get("url") or fields.get("server")):
                pinned = SERVER_BACKEND
            if pinned and pinned != "auto":
                backends = backends or [pinned]
            backend = self.backend or pinned or row.backend or DEFAULT_BACKEND
            for name in (backend, *backends):
                check_backend(name)
            if self.url and fields.get("url") is None and not fields.get("server"):
                fields["url"] = self.url
            is_foreign_server = pinned and backend != pinned and capabilities_of(pinned).is_server
            spec = build_spec(
                {**fields, "backend": pinned if is_foreign_server else backend}, row.base
            )
            server = server_id(spec.url, spec.server)
            if is_foreign_server:
                # Not for this run's backend, so it will be skipped.
                spec = replace(spec, backend=backend, url=None, server=())
            folder = self.models.local(spec.checkpoint or spec.model)
            if folder and not spec.no_weights:
                spec = with_checkpoint(spec, folder)
            options = fields.get("options")
            file = Path(options).name if isinstance(options, str | Path) else ""
            return Case(
                spec,
                tuple(backends),
                server=server,
                row_name=row.name,
                options_name=file,
                names_quantization=bool(fields.get("quantization")),
            )

    def on_own_backend(self, row: ConfigRow) -> Case:
        """Return the row's test as `case` does, but on its own backend if the run's will not do."""
        case = self.case(row)
        if case.backends and case.spec.backend not in (*case.backends, "auto"):
            return Planner(self.models, case.backends[0]).case(row)
        return case

    def suite_cases(self, rows: Sequence[ConfigRow]) -> list[Case]:
        """Return a uniquely named test for every task of every suite of the rows."""
        cases = [
            counterparts.paired(case, row, rows, self)
            for row in counterparts.rows_with_tests(rows, self)
            for case in self._row_cases(row)
        ]
        cases = with_server_ids(_without_repeated_file_checks(cases))
        return _with_unique_names(_with_options_named(cases))

    def _row_cases(self, row: ConfigRow) -> list[Case]:
        """Return a test for every task of one row's suites.

        A row that names no suites also gets `export` and `audit`, if its checkpoint may be a
        quantised export. For an embedding model or a reranker it gets that kind's suite alone.
        """
        row_case = self.case(row)
        cases = []
        with prefix_errors(row.place):
            wanted = [(suites.canonical(name), settings) for name, settings in row.suites]
            has_default_suites = row.suites is ConfigRow.suites
            kind = self._local_kind(row_case.spec) if has_default_suites else None
            if kind:
                wanted = [(kind, {})]
            is_export = has_default_suites and not kind and self._may_be_export(row_case.spec)
            if is_export:
                wanted = [("export", {}), *wanted, ("audit", {})]
            prompted = {name for name, _ in wanted if "prompts" in suites.settings_of(name)}
            if row.prompts and not prompted:
                raise ConfigError("none of the suites takes prompts; add drift or similarity")
            for suite, settings in wanted:
                if row.prompts and suite in prompted:
                    settings = {"prompts": row.prompts, **settings}
                implied = is_export and suite in ("export", "audit")
                is_default = has_default_suites and not (implied or row.prompts)
                for task in self._suite_tasks(suite, settings, row.base, is_default):
                    cases.append(_suite_case(row_case, suite, task, implied=implied))
        return cases

    def _local_kind(self, spec: LLMSpec) -> str | None:
        """Return "embedding" or "rerank" if the model is a local folder of that kind, else None.

        The hub's cache is not read, as a test's id must not depend on what has been downloaded.
        """
        folder = self.models.local(spec.model)
        # A model that cannot be read or tested fails in its own test.
        with suppress(TrtllmError):
            if folder and (pooling := read_pooling(spec.model, folder)):
                return pooling.kind
        return None

    def _may_be_export(self, spec: LLMSpec) -> bool:
        """Return whether the spec's checkpoint may be a quantised export in a readable format.

        A checkpoint that is not downloaded yet may be one, as that is only known once it is.
        """
        if not spec.checkpoint or spec.oracle != "transformers":
            return False
        folder = self.models.local(spec.checkpoint)
        if folder is None:
            return True
        return folder.is_dir() and read_weights(folder).stored.readable

    def _suite_tasks(
        self, suite: str, settings: Mapping[str, Any], base: Path, is_default: bool
    ) -> list[Task]:
        """Return a suite's tasks, which are the same objects for all rows with these settings."""
        key = (suite, repr(settings), base, is_default)
        if key not in self._tasks:
            self._tasks[key] = suites.tasks(suite, settings, base)
            for task in self._tasks[key]:
                task.is_default = is_default
        return self._tasks[key]
