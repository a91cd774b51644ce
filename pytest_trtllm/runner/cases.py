"""From config rows and markers to the tests that they ask for. Nothing is loaded or fetched."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.capabilities import DEFAULT_BACKEND, SERVER_BACKEND, capabilities_of, check_backend
from ..core.errors import ConfigError
from ..core.frozen import digest
from ..core.spec import LLMSpec
from ..core.verdict import Finding
from ..formats.checkpoints import with_checkpoint
from ..formats.config import Row
from ..formats.model_config import read_weights
from ..formats.specs import build_spec
from ..formats.text import naming
from ..store.files import safe_name
from ..store.models import Models
from ..tasks import suites
from ..tasks.task import Task
from .disclosures import suite_changes
from .provenance import flattened, without_secrets

# Baselines are named by what this leaves, so it cannot follow the reports' rules for secrets.
_CREDENTIALS = re.compile(r"(?<=://)[^\s/]*@|(token|key|secret|password)[= ][^\s&]+", re.I)


@dataclass(frozen=True)
class Case:
    """One test's spec. `backends`, if any, are the only ones able to run it.

    `server` is the id of its server, even in a run whose backend leaves that out of the spec.
    An `implied` one was not asked for, and is skipped where its checkpoint is no export.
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
    # What the task changed in the row's own spec, for its verdict.
    changes: Sequence[Finding] = ()

    @property
    def group(self) -> str:
        """Names the tests that share an engine, in the same way on every machine."""
        label = self.row_name or self.spec.label.removesuffix(f"-{self.spec.server_id}")
        return safe_name(f"{self.spec.name}-{label}")

    @property
    def title(self) -> str:
        """The configuration in reports. Test ids keep the options' digest, as they always have."""
        own = self.spec.options_digest
        described = own and self.options_name and self.spec.label.replace(own, self.options_name)
        return self.row_name or described or self.spec.label

    @property
    def weights(self) -> str:
        """The same for all tests that may share a baseline."""
        return safe_name(f"{self.spec.name}-{self.spec.weights_name}")


def server_id(url: str | None, command: Sequence[str]) -> str | None:
    """It stays the same when a password or key changes."""
    written = _CREDENTIALS.sub("", url or " ".join(command)).rstrip("/")
    return digest(written, 6) if written else None


def told_apart(cases: Sequence[Case]) -> list[Case]:
    """With the server's id in each label that several servers would share."""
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
    """By their file, or else by those that not all of the model's rows share."""
    flat = [dict(flattened(without_secrets(case.spec.own_options))) for case in cases]
    shared: dict[str, dict[str, Any]] = {}
    for case, own in zip(cases, flat, strict=True):
        known = shared.setdefault(case.spec.name, own)
        shared[case.spec.name] = {
            name: known[name] for name in known if own.get(name) == known[name]
        }
    named, digests = [], defaultdict[tuple[str, str], set[str | None]](set)
    for case, own in zip(cases, flat, strict=True):
        apart = {n: v for n, v in own.items() if n not in shared[case.spec.name]} or own
        words = ",".join(f"{name.rpartition('.')[2]}={value}" for name, value in apart.items())
        named.append(replace(case, options_name=case.options_name or words[:60]))
        digests[case.spec.name, named[-1].title].add(case.spec.options_digest)
    # Two rows that read the same keep their digests.
    return [
        replace(c, options_name="") if len(digests[c.spec.name, c.title]) > 1 else c for c in named
    ]


class Planner:
    """`backend` and `url` are the command line's."""

    def __init__(self, models: Models, backend: str | None = None, url: str | None = None) -> None:
        self.models = models
        self.backend = backend or (url and SERVER_BACKEND)
        self.url = url
        self._tasks: dict[Any, list[Task]] = {}
        if self.backend:
            check_backend(self.backend)

    def case(self, row: Row) -> Case:
        """The row's own spec, before any task derives another from it."""
        with naming(row.place):
            fields, backends = dict(row.fields), list(row.backends)
            pinned = fields.pop("backend", None) or (
                (fields.get("url") or fields.get("server")) and SERVER_BACKEND
            )
            if pinned and pinned != "auto":
                backends = backends or [pinned]
            backend = self.backend or pinned or row.backend or DEFAULT_BACKEND
            for name in (backend, *backends):
                check_backend(name)
            if self.url and fields.get("url") is None and not fields.get("server"):
                fields["url"] = self.url
            elsewhere = pinned and backend != pinned and capabilities_of(pinned).is_server
            spec = build_spec({**fields, "backend": pinned if elsewhere else backend}, row.base)
            server = server_id(spec.url, spec.server)
            if elsewhere:
                # Not for this run's backend, so it will be skipped.
                spec = replace(spec, backend=backend, url=None, server=())
            folder = self.models.local(spec.checkpoint or spec.model)
            if folder and not spec.no_weights:
                spec = with_checkpoint(spec, folder)
            options = fields.get("options")
            stem = Path(options).stem if isinstance(options, str | Path) else ""
            return Case(spec, tuple(backends), server=server, row_name=row.name, options_name=stem)

    def suite_cases(self, rows: Sequence[Row]) -> list[Case]:
        every = [case for row in rows for case in self._row_cases(row)]
        # What needs no engine is asked once for a checkpoint, however many rows it has.
        once = {
            at if case.task and case.task.needs_engine else (case.spec.key, case.task): case
            for at, case in enumerate(every)
        }
        cases = told_apart(list(once.values()))
        cases = _with_options_named(cases)
        seen: Counter[tuple[str | None, str]] = Counter()
        for index, case in enumerate(cases):
            count = seen[case.suite, case.name] = seen[case.suite, case.name] + 1
            cases[index] = replace(case, name=f"{case.name}-{count}") if count > 1 else case
        return cases

    def _row_cases(self, row: Row) -> list[Case]:
        plain = self.case(row)
        cases = []
        with naming(row.place):
            named = [(suites.canonical(name), settings) for name, settings in row.suites]
            prompted = {name for name, _ in named if "prompts" in suites.settings_of(name)}
            if row.prompts and not prompted:
                raise ConfigError("none of the suites takes prompts; add drift or similarity")
            implied = row.suites is Row.suites and self._may_be_export(plain.spec)
            for suite, settings in [*[("export", {})] * implied, *named]:
                if row.prompts and suite in prompted:
                    settings = {"prompts": row.prompts, **settings}
                for task in self._suite_tasks(suite, settings, row.base):
                    case = replace(plain, spec=task.spec_for(plain.spec), suite=suite, task=task)
                    if task.needs_engine:
                        case = replace(case, changes=tuple(suite_changes(plain.spec, case.spec)))
                    else:
                        case = replace(
                            case, backends=(), server=None, implied=implied, row_name=None
                        )
                    variant = task.name.removeprefix(suite).strip("-_")
                    variant = "" if suites.ALIASES.get(variant) == suite else variant
                    name = "-".join(filter(None, (case.group, variant and safe_name(variant))))
                    cases.append(replace(case, name=name))
        return cases

    def _may_be_export(self, spec: LLMSpec) -> bool:
        """Of one that is still on the hub, only the run can tell."""
        if not spec.checkpoint or spec.oracle != "transformers":
            return False
        folder = self.models.local(spec.checkpoint)
        if folder is None:
            return True
        return folder.is_dir() and read_weights(folder).stored.readable

    def _suite_tasks(self, suite: str, settings: Mapping[str, Any], base: Path) -> list[Task]:
        key = (suite, repr(settings), base)
        if key not in self._tasks:
            self._tasks[key] = suites.tasks(suite, settings, base)
        return self._tasks[key]
