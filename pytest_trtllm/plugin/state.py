"""From pytest's options to our own objects, made once for each process."""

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
from ..core.settings import Settings
from ..core.spec import LLMSpec
from ..core.verdict import Result
from ..formats.config import Row, read_config
from ..report.redaction import Secrets, redacted
from ..runner.cases import Case, Planner
from ..runner.checker import Checker
from ..runner.session import Session
from ..store import durations
from ..store.bundled import bundled
from . import options


@dataclass(eq=False)
class Planned:
    """One of our tests. `name` is the same wherever the test is collected.

    It is `flagged` if the flags or the config say what it runs. A `conflict` with them is an error
    only if the test is selected.
    """

    name: str
    case: Case | None = None
    marked: dict[str, Any] = field(default_factory=dict)
    flagged: bool = False
    conflict: str = ""
    results: list[Result] = field(default_factory=list)

    @property
    def group(self) -> str:
        return self.case.group if self.case else "other"


PLANNED = pytest.StashKey[Planned]()
_STATE = pytest.StashKey["State"]()


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except TrtllmError as error:
        raise pytest.UsageError(redacted(str(error))) from None


class State:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.from_controller = getattr(config, "workerinput", {}).get("trtllm", {})
        self.run = self.from_controller.get("run") or token_hex(4)
        self.collected: list[pytest.Item] = []
        # Every test of the selection, before sharding; and remarks for the summary.
        self.planned: list[str] = []
        self.notes: list[str] = []

    @classmethod
    def of(cls, config: pytest.Config) -> State:
        if _STATE not in config.stash:
            config.stash[_STATE] = cls(config)
        return config.stash[_STATE]

    def option(self, name: str) -> Any:
        return options.value(self.config, name)

    def check_reads_only(self, names: Iterable[str] = ("record", "update", "accept")) -> None:
        for name in names:
            if self.option(name):
                raise ConfigError(f"this command {name}s nothing; leave out {options.flag(name)}")

    @staticmethod
    def ours(items: Iterable[pytest.Item]) -> list[Planned]:
        return [item.stash[PLANNED] for item in items if PLANNED in item.stash]

    def unit(self, planned: Planned) -> str:
        """Names the tests that stay in one process: those of an engine, or of a new baseline."""
        return planned.case.weights if planned.case and self.settings.accept else planned.group

    @cached_property
    def secrets(self) -> Secrets:
        """Those of the environment and the flags. Each spec adds its own, by `learn_secrets`."""
        found = Secrets()
        found.learn([*map(str, self.config.invocation_params.args)])
        found.learn([self.option(name) for name in ("launcher", "oracle_launcher", "url")])
        return found

    def learn_secrets(self, spec: LLMSpec) -> None:
        self.secrets.learn([spec.options, spec.server, spec.url])

    @cached_property
    def root(self) -> Path:
        """pytest's root, unless it took the value of one of our flags for a test path."""
        root, here = self.config.rootpath, self.config.invocation_params.dir
        chosen = self.config.inipath or self.config.getoption("rootdir")
        elsewhere = self.config.args_source.name == "ARGS" and not here.is_relative_to(root)
        return root if chosen or elsewhere else here

    @cached_property
    def settings(self) -> Settings:
        given = {entry.name: self.option(entry.name) for entry in fields(Settings)}
        default = (self.root / "references", bundled("references"))
        given["references"] = (
            [given["references"]] if given["references"] else list(dict.fromkeys(default))
        )
        for name in ("launcher", "oracle_launcher"):
            try:
                given[name] = shlex.split(given[name] or "")
            except ValueError as error:
                raise ConfigError(f"{options.flag(name)} {given[name]!r}: {error}") from None
        given["record"] = given["record"] or given["update"]
        return Settings(**{name: value for name, value in given.items() if value is not None})

    @cached_property
    def session(self) -> Session:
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
        """Read once, as every worker must sort alike while another run may rewrite them."""
        if hasattr(self.config, "workerinput"):
            return self.from_controller.get("durations", {})
        return durations.read(self.settings.cache)

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.session.models, self.option("backend"), self.option("url"))

    @cached_property
    def model(self) -> str | None:
        """--trtllm-model, unless it is only a setting and a config is on the command line."""
        model, config = (options.on_command_line(self.config, name) for name in ("model", "config"))
        if self.option("model") and self.option("config") and model == config:
            raise ConfigError("--trtllm-config and --trtllm-model exclude each other; give one")
        if config or not self.option("model"):
            for name in options.OF_THE_MODEL:
                if options.on_command_line(self.config, name) or (self.option(name) and not config):
                    raise ConfigError(
                        f"{options.flag(name)} describes --trtllm-model, which is not given; "
                        "add it, or put this in the config or marker. -m selects among tests"
                    )
            return None
        return self.option("model")

    @cached_property
    def rows(self) -> Sequence[Row]:
        if self.model is None:
            return read_config(self.option("config") or bundled("suites") / "quick.yaml")
        shared = {
            name: self.option(name) for name in ("model", "checkpoint", "quantization", "options")
        }
        suites: list[tuple[str, Any]] = [(name, {}) for name in self._listed("suites") if name]
        prompts = self.option("prompts")
        grid = itertools.product(self._listed("dtype"), self._sizes("tp"), self._sizes("pp"))
        named_here = options.on_command_line(self.config, "model")
        return [
            Row(
                "",
                self.config.invocation_params.dir if named_here else self.root,
                {**shared, "dtype": dtype, "tp": tp, "pp": pp},
                suites if self.option("suites") else Row.suites,
                prompts=prompts and str(prompts),
            )
            for dtype, tp, pp in grid
        ]

    @cached_property
    def flags(self) -> list[dict[str, Any]]:
        """The rows of --trtllm-model as a marker's keys, whose paths start elsewhere."""
        spec = self.planner.case(self.rows[0]).spec
        names = {"model": spec.model, "checkpoint": spec.checkpoint}
        rows = ({**row.fields, **names} for row in self.rows)
        return [{key: value for key, value in row.items() if value is not None} for row in rows]

    def _listed(self, name: str) -> Sequence[str | None]:
        found = self.option(name)
        return [part.strip().lower() for part in found.split(",")] if found else [None]

    def _sizes(self, name: str) -> list[Any]:
        return [int(part) if part and part.isdecimal() else part for part in self._listed(name)]

    @cached_property
    def cases(self) -> list[Case]:
        return self.planner.suite_cases(self.rows)

    @cached_property
    def checker(self) -> Checker:
        # From the whole config, so that selecting or sharding changes no verdict.
        checks = len(self.cases) + int(self.settings.own_checks)
        return Checker(self.session, checks, self.command("--trtllm-record"))

    @property
    def program(self) -> list[str]:
        return ["pytest-trtllm", "run"] if self.config.getoption("trtllm_bundled") else ["pytest"]

    def rerun(self, planned: Planned) -> str:
        return self.command("--trtllm-only", planned.name)

    def command(self, *added: str) -> str:
        """This run's own command line, without secrets or what writes references, and with more."""
        dropped = ("--trtllm-bundled", "--trtllm-record", "--trtllm-update", "--trtllm-accept")
        given = [self.secrets.hide(str(word)) for word in self.config.invocation_params.args]
        kept = [word for word in given if word not in dropped]
        return shlex.join([*self.program, *options.with_flags(kept, *added)])
