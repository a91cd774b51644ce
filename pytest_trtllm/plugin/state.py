"""Turning pytest's options into our own objects, each made once for a process."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from secrets import token_hex
from typing import Any

import pytest

from ..core.errors import ConfigError, TrtllmError
from ..core.redaction import Secrets
from ..core.settings import Settings
from ..core.spec import LLMSpec
from ..core.verdict import Result
from ..formats.config import ConfigRow, read_config
from ..report.redaction import redacted
from ..runner import counterparts
from ..runner.cases import Case, Planner
from ..runner.checker import Checker
from ..runner.session import Session
from ..store import durations
from ..store.bundled import bundled
from . import options


@dataclass(eq=False)
class PlannedTest:
    """What one of our collected tests will run, and the results that it has given so far.

    `name` is the same wherever the test is collected. `case` is None if it names no model. `marked`
    has the keys of its markers. It is `flagged` if the flags or the config say what it runs.
    `conflict` describes a clash between its marker and the flags, which is an error only if the
    test is selected. `position` is its place in the reports, whenever it happens to run.
    """

    name: str
    case: Case | None = None
    marked: dict[str, Any] = field(default_factory=dict)
    flagged: bool = False
    conflict: str = ""
    position: int = 0
    results: list[Result] = field(default_factory=list)

    @property
    def group(self) -> str:
        """The name of the tests that share this one's engine, or "other" if it names no model."""
        return self.case.group if self.case else "other"


# Where a printed command that repeats one test writes its report.
RERUN_FOLDER = "trtllm-rerun"
_MAY_HAVE_SECRETS = ("launcher", "oracle_launcher", "url", "against")
PLANNED = pytest.StashKey[PlannedTest]()
_STATE = pytest.StashKey["State"]()


@contextmanager
def as_usage_error() -> Iterator[None]:
    """Turn any of our errors in the block into pytest's UsageError, with secrets masked."""
    try:
        yield
    except TrtllmError as error:
        raise pytest.UsageError(redacted(str(error))) from None


class State:
    """The plugin's state in one pytest process. Its objects are made on first use."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.from_controller = getattr(config, "workerinput", {}).get("trtllm", {})
        self.run = self.from_controller.get("run") or token_hex(4)
        self.collected: list[pytest.Item] = []
        # The names of all selected tests, before sharding.
        self.planned: list[str] = []
        # Remarks for the run's summary.
        self.notes: list[str] = []

    @classmethod
    def of(cls, config: pytest.Config) -> State:
        """Return the state that belongs to a pytest config, and create it on the first call."""
        if _STATE not in config.stash:
            config.stash[_STATE] = cls(config)
        return config.stash[_STATE]

    def option(self, name: str) -> Any:
        """Return the value of one of our options from its flag or setting, or None if unset."""
        return options.value(self.config, name)

    def refuse_writing_flags(self, names: Iterable[str] = ("record", "update", "accept")) -> None:
        """Raise ConfigError if any of the named options, which write references, is set."""
        for name in names:
            if self.option(name):
                raise ConfigError(f"this command {name}s nothing; leave out {options.flag(name)}")

    @staticmethod
    def ours(items: Iterable[pytest.Item]) -> list[PlannedTest]:
        """Return the plan of each item that uses our fixtures, and leave out all other items."""
        return [item.stash[PLANNED] for item in items if PLANNED in item.stash]

    def unit(self, planned: PlannedTest) -> str:
        """Return the name of the set of tests that must stay in one process with this test.

        Those are the tests of its engine or, while accepting, all that may share its baseline.
        """
        return planned.case.weights if planned.case and self.settings.accept else planned.group

    @cached_property
    def secrets(self) -> Secrets:
        """The secrets to mask in output: those of the environment, the flags and learnt specs."""
        secrets = Secrets()
        secrets.learn([*map(str, self.config.invocation_params.args)])
        secrets.learn([self.option(name) for name in _MAY_HAVE_SECRETS])
        return secrets

    def learn_secrets(self, spec: LLMSpec) -> None:
        """Add the secrets in a spec's options, commands and URL to those that are masked."""
        self.secrets.learn([spec.options, spec.server, spec.url, spec.launcher])

    @cached_property
    def root(self) -> Path:
        """The project's root folder, under which references and relative paths are found.

        It is pytest's root, unless pytest chose that by taking one of our flags' values for a test
        path.
        """
        root, cwd = self.config.rootpath, self.config.invocation_params.dir
        if self.config.inipath or self.config.getoption("rootdir"):
            return root
        has_test_paths = self.config.args_source == pytest.Config.ArgsSource.ARGS
        return root if has_test_paths and not cwd.is_relative_to(root) else cwd

    @cached_property
    def settings(self) -> Settings:
        """The run's settings, from our flags, pytest's config file and the defaults."""
        values = {entry.name: self.option(entry.name) for entry in fields(Settings)}
        if values["references"]:
            values["references"] = [values["references"]]
        else:
            default_folders = (self.root / "references", bundled("references"))
            values["references"] = list(dict.fromkeys(default_folders))
        for name in ("launcher", "oracle_launcher"):
            try:
                values[name] = shlex.split(values[name] or "")
            except ValueError as error:
                raise ConfigError(f"{options.flag(name)} {values[name]!r}: {error}") from None
        values["record"] = values["record"] or values["update"]
        return Settings(**{name: value for name, value in values.items() if value is not None})

    @cached_property
    def session(self) -> Session:
        """This process's session, with its pool of engines. It closes when pytest ends."""
        # The terminal itself, for progress bars, while pytest captures everything else.
        capture = self.config.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            progress = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        self.config.add_cleanup(progress.close)
        session = Session(self.settings, progress, self.from_controller.get("pid"), self.run)
        self.config.add_cleanup(session.close)
        return session

    @cached_property
    def durations(self) -> dict[str, float]:
        """The seconds that each group of tests took in earlier runs.

        Only the controller reads them, as all workers must sort alike while another run may rewrite
        them.
        """
        if hasattr(self.config, "workerinput"):
            return self.from_controller.get("durations", {})
        return durations.read(self.settings.cache)

    @cached_property
    def planner(self) -> Planner:
        """The planner that turns config rows and markers into tests for this run's backend."""
        return Planner(self.session.models, self.option("backend"), self.option("url"))

    @cached_property
    def model(self) -> str | None:
        """The model of --trtllm-model, or None if the run takes its models from a config.

        A flag overrides a setting. It is a ConfigError to give both in the same way, or to describe
        a model that is not given.
        """
        model_is_flag = options.on_command_line(self.config, "model")
        config_is_flag = options.on_command_line(self.config, "config")
        if self.option("model") and self.option("config") and model_is_flag == config_is_flag:
            raise ConfigError("--trtllm-config and --trtllm-model exclude each other; give one")
        if self.option("model") and not config_is_flag:
            return self.option("model")
        for name in options.OF_THE_MODEL:
            # A config on the command line overrides the model's settings along with the model.
            is_flag = options.on_command_line(self.config, name)
            if is_flag or (self.option(name) and not config_is_flag):
                raise ConfigError(
                    f"{options.flag(name)} describes --trtllm-model, which is not given; "
                    "add it, or put this in the config or marker. -m selects among tests"
                )
        return None

    @cached_property
    def rows(self) -> Sequence[ConfigRow]:
        """The rows to test, with --trtllm-against filled in where `parity` names no engine."""
        rows, against = self._written_rows(), self.option("against")
        return counterparts.with_default_against(rows, against) if against else rows

    def _written_rows(self) -> Sequence[ConfigRow]:
        """Return the config's rows, or one for each dtype, tp and pp of --trtllm-model."""
        if self.model is None:
            return read_config(self.option("config") or bundled("suites") / "quick.yaml")
        shared = {
            name: self.option(name) for name in ("model", "checkpoint", "quantization", "options")
        }
        suites: list[tuple[str, Any]] = [(name, {}) for name in self._listed("suites") if name]
        if self.option("against") and (counterparts.SUITE, {}) not in suites:
            suites.append((counterparts.SUITE, {}))
        prompts = self.option("prompts")
        grid = itertools.product(self._listed("dtype"), self._sizes("tp"), self._sizes("pp"))
        model_is_flag = options.on_command_line(self.config, "model")
        return [
            ConfigRow(
                "",
                self.config.invocation_params.dir if model_is_flag else self.root,
                {**shared, "dtype": dtype, "tp": tp, "pp": pp},
                suites if self.option("suites") or self.option("against") else ConfigRow.suites,
                prompts=str(prompts) if prompts else None,
            )
            for dtype, tp, pp in grid
        ]

    @cached_property
    def flags(self) -> list[dict[str, Any]]:
        """Each row of --trtllm-model as the keys of an `llm` marker.

        The model and checkpoint are resolved, as a marker's relative paths start from another
        folder.
        """
        spec = self.planner.case(self.rows[0]).spec
        names = {"model": spec.model, "checkpoint": spec.checkpoint}
        rows = ({**row.fields, **names} for row in self.rows)
        return [{key: value for key, value in row.items() if value is not None} for row in rows]

    def _listed(self, name: str) -> Sequence[str | None]:
        """Return the lower-case items of a comma-separated option, or [None] if it is unset."""
        text = self.option(name)
        return [part.strip().lower() for part in text.split(",")] if text else [None]

    def _sizes(self, name: str) -> list[Any]:
        """Return the items of a comma-separated option, as integers where they are numbers."""
        return [int(part) if part and part.isdecimal() else part for part in self._listed(name)]

    @cached_property
    def cases(self) -> list[Case]:
        """Every test that the rows' suites ask for, whether or not it is selected."""
        return self.planner.suite_cases(self.rows)

    @cached_property
    def checker(self) -> Checker:
        """The checker that runs this process's checks."""
        # Count the whole config's checks, so that selecting or sharding changes no verdict.
        checks = len(self.cases) + int(self.settings.own_checks)
        return Checker(self.session, checks, self.command("--trtllm-record"))

    @property
    def program(self) -> list[str]:
        """The words that started this run: `pytest`, or `pytest-trtllm run`."""
        return ["pytest-trtllm", "run"] if self.config.getoption("trtllm_bundled") else ["pytest"]

    def rerun(self, planned: PlannedTest) -> str:
        """Return the shell command that runs only this test again.

        Its report and JUnit file go to a folder of their own, and do not replace the whole run's.
        """
        added = ["--trtllm-only", planned.name]
        if self.option("report"):
            added.append(f"--trtllm-report={RERUN_FOLDER}")
        if self.config.getoption("xmlpath", None):
            added.append(f"--junitxml={RERUN_FOLDER}/junit.xml")
        replaced = ("--trtllm-only", "--trtllm-report", "--junitxml", "--junit-xml")
        return self.command(*added, replaced=replaced)

    def command(self, *added: str, replaced: Sequence[str] = ()) -> str:
        """Return this run's command line for a shell, with the `added` words at its end.

        Secrets are masked, and the flags that write references are left out. So are the flags in
        `replaced`, with their values.
        """
        dropped = ("--trtllm-bundled", "--trtllm-record", "--trtllm-update", "--trtllm-accept")
        words = [self.secrets.hide(str(word)) for word in self.config.invocation_params.args]
        kept = [word for word in words if word not in dropped]
        kept = options.without_flags(kept, "--trtllm-accept-reason", *replaced)
        return shlex.join([*self.program, *options.with_flags(kept, *added)])
