"""The `doctor` command, which prints what a bug report should say of a machine and its engine."""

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
from ..store.bundled import bundled
from .feature_checks import EffectNotObservable, FeatureChecks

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
_SECONDS_FOR_FEATURES = 60
_DOUBTFUL = "DOUBTFUL: accepted, but its effect was not seen"


class Doctor:
    """Examines the machine and its engines. `healthy` turns False once anything has failed.

    It prints as it goes, so that an engine that hangs still leaves a report.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.healthy = True
        self._key_variables = {"TRTLLM_TEST_API_KEY"}

    def _print(self, label: str, value: object) -> None:
        """Print one labelled line of the report, with secrets masked."""
        text = redacted(str(value), self._key_variables).replace("\n", "\n" + " " * 22)
        print(f"  {label:19} {text}", flush=True)

    def report_failure(self, label: str, error: TrtllmError) -> None:
        """Print an error under a label, and mark the examination as not healthy."""
        self.healthy = False
        self._print(label, f"FAILED ({error.status}): {error}")

    def describe_machine(self) -> None:
        """Print the installed versions, the GPUs and the folders in use."""
        print("Versions")
        self._print("python", f"{platform.python_version()} on {platform.platform()}")
        for name in _PACKAGES:
            try:
                self._print(name, version(name))
            except PackageNotFoundError:
                self._print(name, "not installed")
        # Only a launcher's program is printed, as its arguments often carry a container's secrets.
        launcher = self.session.settings.launcher
        if launcher:
            self._print("launcher", f"{Path(launcher[0]).name}; the worker's versions may differ")
        launcher = self.session.pool.oracle_launcher
        if launcher:
            self._print("oracle launcher", f"{Path(launcher[0]).name}; its versions may differ")
        print("GPUs")
        self._describe_gpus()
        print("Folders")
        self._describe_folders()

    def _describe_gpus(self) -> None:
        """Print each visible GPU with its memory, architecture and driver, or else the error."""
        try:
            gpus = self.session.pool.gpus
        except TrtllmError as error:
            self.report_failure("driver", error)
            return
        for number, gpu in enumerate(gpus):
            description = f"{gpu.name}, {gpu.memory:.1f} GiB, sm{gpu.sm}, driver {gpu.driver}"
            self._print(f"gpu {number}", description)
        if not gpus:
            self._print("visible", "none")

    def _describe_folders(self) -> None:
        """Print the folders of models, datasets, references and caches, with their free space."""
        from huggingface_hub import constants

        settings = self.session.settings
        cache = self.session.pool.cache
        try:
            self._print("models root", self.session.models.root or "not set")
        except ConfigError as error:
            self.report_failure("models root", error)
        self._print("datasets", _folder_text(settings.datasets) if settings.datasets else "the hub")
        for folder in settings.references:
            label = "bundled references" if folder == bundled("references") else "references"
            self._print(label, _folder_text(folder))
        offline = ", offline" if constants.HF_HUB_OFFLINE else ""
        self._print("hub cache", _folder_text(Path(constants.HF_HUB_CACHE)) + offline)
        self._print("cache", _folder_text(settings.cache))
        sizes = [entry.size for entry in cache.entries()]
        usage = f"{len(sizes)}, which take {size_text(sum(sizes))} of {size_text(cache.cap)}"
        self._print("cache entries", usage)

    def try_engines(self, cases: Sequence[Case]) -> None:
        """Load each distinct engine of the cases and try its features.

        It is a failure if there are cases and none of them is for this machine's backend.
        """
        case_by_engine = {case.spec.key: case for case in cases}
        were_tried = [self._try_engine(case) for case in case_by_engine.values()]
        if were_tried and not any(were_tried):
            self.report_failure("engines", ConfigError("all rows need another --trtllm-backend"))

    def _try_engine(self, case: Case) -> bool:
        """Load a case's engine, print its settings and try its features.

        Returns False if the case is for another backend, and True otherwise, even if it failed.
        """
        key_variable = case.spec.options.get("api_key_env")
        if key_variable:
            self._key_variables.add(str(key_variable))
        print(f"Engine {redacted(case.group)}", flush=True)
        start_time = time.monotonic()
        try:
            reason = self.session.misfit(case)
            if reason:
                self._print("not tried", reason)
                return False
            llm = self.session.llm(case.spec)
            info = llm.info
            self._print("loaded", f"{info.backend} on {info.device}, {info.precision}")
            self._print("load time", f"{time.monotonic() - start_time:.1f} s")
            self._print("versions", _assignments(info.versions))
            self._print("settings", _assignments(info.settings))
            limits = ("max_logprobs", "max_batch_size", "max_seq_len", "kv_cache_tokens")
            self._print("limits", _assignments({name: getattr(info, name) for name in limits}))
            for note in info.notes:
                self._print("note", note)
            self.try_features(llm)
        except TrtllmError as error:
            self.report_failure("load", error)
        finally:
            self.session.release()
        return True

    def try_features(self, llm: LLM) -> None:
        """Try the engine's features for up to a minute, and print whether each has an effect."""
        untried = set(llm.info.features)
        deadline = time.monotonic() + _SECONDS_FOR_FEATURES
        for name, has_effect in FeatureChecks(llm).by_feature().items():
            if time.monotonic() > deadline:
                self._print("stopped", f"after {_SECONDS_FOR_FEATURES} s")
                break
            untried.discard(name)
            self._try_feature(name, has_effect)
        if untried:
            self._print("claimed, not tried", ", ".join(sorted(untried)))

    def _try_feature(self, name: str, has_effect: Callable[[], bool]) -> None:
        """Run one feature's check, and print whether it works, is unsupported or failed."""
        try:
            self._print(name, "works" if has_effect() else _DOUBTFUL)
        except EffectNotObservable as reason:
            self._print(name, reason)
        except Unsupported:
            self._print(name, "not supported")
        except ConfigError as error:
            self._print(name, f"not tried: {error}")
        except TrtllmError as error:
            self.report_failure(name, error)


def _folder_text(path: Path) -> str:
    """Return a folder's path with its free disk space, or with "(absent)" if it does not exist."""
    if not path.is_dir():
        return f"{path} (absent)"
    return f"{path} ({size_text(shutil.disk_usage(path).free)} free)"


def _assignments(values: Mapping[str, object]) -> str:
    """Return the values that are not None as comma-separated `name=value`, or else "none"."""
    assignments = [f"{name}={value}" for name, value in values.items() if value is not None]
    return ", ".join(assignments) or "none"
