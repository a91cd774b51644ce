"""What a bug report should say of this machine and its engine."""

from __future__ import annotations

import platform
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from ..core.errors import ConfigError, TrtllmError, Unsupported
from ..core.llm import LLM
from ..report.redaction import redacted
from ..report.wording import size_text
from ..runner.cases import Case
from ..runner.session import Session
from .feature_checks import Probes, Untried

_PACKAGES = (
    "pytest-trtllm",
    "tensorrt-llm",
    "tensorrt",
    "torch",
    "transformers",
    "peft",
    "pytest",
    "pytest-xdist",
)
_SECONDS = 60
_DOUBTFUL = "DOUBTFUL: accepted, but its effect was not seen"


class Doctor:
    """Prints as it goes, so that an engine that hangs still leaves a report."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.healthy = True
        self._key_variables = {"TRTLLM_TEST_API_KEY"}

    def _say(self, name: str, value: object) -> None:
        text = redacted(str(value), self._key_variables).replace("\n", "\n" + " " * 22)
        print(f"  {name:19} {text}", flush=True)

    def complain(self, name: str, error: TrtllmError) -> None:
        self.healthy = False
        self._say(name, f"FAILED ({error.status}): {error}")

    def describe_machine(self) -> None:
        print("Versions")
        self._say("python", f"{platform.python_version()} on {platform.platform()}")
        for name in _PACKAGES:
            try:
                self._say(name, version(name))
            except PackageNotFoundError:
                self._say(name, "not installed")
        if launcher := self.session.settings.launcher:
            # Its arguments often carry a container's secrets.
            self._say("launcher", f"{Path(launcher[0]).name}; the worker's versions may differ")
        if launcher := self.session.pool.oracle_launcher:
            self._say("oracle launcher", f"{Path(launcher[0]).name}; its versions may differ")
        print("GPUs")
        self._describe_gpus()
        print("Folders")
        self._describe_folders()

    def _describe_gpus(self) -> None:
        try:
            gpus = self.session.pool.gpus
        except TrtllmError as error:
            return self.complain("driver", error)
        for number, gpu in enumerate(gpus):
            facts = f"{gpu.name}, {gpu.memory:.1f} GiB, sm{gpu.sm}, driver {gpu.driver}"
            self._say(f"gpu {number}", facts)
        if not gpus:
            self._say("visible", "none")

    def _describe_folders(self) -> None:
        from huggingface_hub import constants

        settings, cache = self.session.settings, self.session.pool.cache
        try:
            self._say("models root", self.session.models.root or "not set")
        except ConfigError as error:
            self.complain("models root", error)
        self._say("datasets", _folder(settings.datasets) if settings.datasets else "the hub")
        for folder in settings.references:
            self._say("references", _folder(folder))
        offline = ", offline" if constants.HF_HUB_OFFLINE else ""
        self._say("hub cache", _folder(Path(constants.HF_HUB_CACHE)) + offline)
        self._say("cache", _folder(settings.cache))
        sizes = [entry.size for entry in cache.entries()]
        self._say("engines", f"{len(sizes)}, {size_text(sum(sizes))} of {size_text(cache.cap)}")

    def examine(self, cases: Sequence[Case]) -> None:
        examined = [self._examine(case) for case in {c.spec.key: c for c in cases}.values()]
        if examined and not any(examined):
            self.complain("engines", ConfigError("all rows need another --trtllm-backend"))

    def _examine(self, case: Case) -> bool:
        spec = case.spec
        if variable := spec.options.get("api_key_env"):
            self._key_variables.add(str(variable))
        print(f"Engine {redacted(case.group)}", flush=True)
        started = time.monotonic()
        try:
            if reason := self.session.misfit(case):
                self._say("not tried", reason)
                return False
            llm = self.session.llm(spec)
            info = llm.info
            self._say("loaded", f"{info.backend} on {info.device}, {info.precision}")
            self._say("load time", f"{time.monotonic() - started:.1f} s")
            self._say("versions", _pairs(info.versions))
            self._say("settings", _pairs(info.settings))
            limits = ("max_logprobs", "max_batch_size", "max_seq_len", "kv_cache_tokens")
            self._say("limits", _pairs({name: getattr(info, name) for name in limits}))
            for note in info.notes:
                self._say("note", note)
            self.try_features(llm)
        except TrtllmError as error:
            self.complain("load", error)
        finally:
            self.session.release()
        return True

    def try_features(self, llm: LLM) -> None:
        untried = set(llm.info.features)
        deadline = time.monotonic() + _SECONDS
        for name, probe in Probes(llm).by_feature().items():
            if time.monotonic() > deadline:
                self._say("stopped", f"after {_SECONDS} s")
                break
            untried.discard(name)
            self._try(name, probe)
        if untried:
            self._say("claimed, not tried", ", ".join(sorted(untried)))

    def _try(self, name: str, probe: Callable[[], bool]) -> None:
        try:
            self._say(name, "works" if probe() else _DOUBTFUL)
        except Untried as reason:
            self._say(name, reason)
        except Unsupported:
            self._say(name, "not supported")
        except ConfigError as error:
            self._say(name, f"not tried: {error}")
        except TrtllmError as error:
            self.complain(name, error)


def _folder(path: Path) -> str:
    if not path.is_dir():
        return f"{path} (absent)"
    return f"{path} ({size_text(shutil.disk_usage(path).free)} free)"


def _pairs(values: Mapping[str, object]) -> str:
    told = [f"{name}={value}" for name, value in values.items() if value is not None]
    return ", ".join(told) or "none"
