"""Everything that one pytest process keeps for its run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import reduce
from operator import add
from pathlib import Path
from secrets import token_hex
from typing import Any, TextIO

from ..core.capabilities import capabilities_of
from ..core.deployment import Deployment, RequiredLengths
from ..core.errors import TrtllmError
from ..core.frozen import digest
from ..core.llm import EngineInfo
from ..core.settings import Settings
from ..core.spec import LLMSpec
from ..pool.handles import PooledLLM, TrustedEngine, WorkerOracle
from ..pool.launcher import may_leave_host
from ..pool.pool import Pool
from ..pool.resolver import Resolver, for_oracle
from ..store.datasets import Datasets
from ..store.fingerprints import Fingerprints
from ..store.models import Models
from ..store.references import Key, Reference, References
from ..tasks.drift import original_weights
from ..tasks.task import Context, Task
from .cases import Case
from .checkpoint.comparison import CheckpointComparison
from .model_changes import ModelChange, model_change
from .provenance import provenance
from .recording import Need, completed, find_paths


class Session:
    """`run` identifies the run, and is the same in all its xdist workers."""

    def __init__(
        self,
        settings: Settings,
        progress: TextIO,
        controller: int | None = None,
        run: str | None = None,
    ) -> None:
        self.settings = settings
        self.run = run or token_hex(4)
        self.progress = progress
        self.models = Models(settings, progress)
        self.pool = Pool(settings, progress, controller)
        self.resolver = Resolver(self.pool, self.models)
        self.checkpoints = CheckpointComparison(self.pool)
        self.references = References(settings.references, progress)
        # By each new reference's stem, what users must know of it.
        self.recorded: dict[str, list[str]] = {}
        # By a reference's checksum, the oracle's transformers and its drift from that reference.
        self.tested_references: dict[str, tuple[str, float]] = {}
        self._datasets = Datasets(settings, progress)
        self._upcoming: dict[str, list[Task | None]] = {}
        self._expected: dict[str, LLMSpec] = {}
        self._resolved: dict[str, str] = {}
        self._bound: dict[tuple[Task, str], tuple[Task, list[Key]]] = {}

    def expect(self, spec: LLMSpec, task: Task | None) -> None:
        """Note a selected test. `task` is None for a test whose work is only known as it runs."""
        self._upcoming.setdefault(spec.key, []).append(task)
        self._expected[spec.key] = spec

    def resolved(self, spec: LLMSpec) -> LLMSpec:
        """With the backend that "auto" stands for. Any other need not be installed."""
        vague = capabilities_of(spec.backend).stands_for
        return replace(spec, backend=self.pool.backend(spec.backend)) if vague else spec

    def misfit(self, case: Case) -> str | None:
        """Why it is not for this run's backend."""
        if not case.backends or (backend := self.pool.backend(case.spec.backend)) in case.backends:
            return None
        return f"needs the backend {' or '.join(case.backends)}, not {backend}"

    def llm(self, spec: LLMSpec) -> PooledLLM:
        deployment = self.resolver.deployment(spec)
        self._resolved[spec.key] = deployment.spec.key
        upcoming = self._upcoming.get(spec.key, [])
        self._upcoming.setdefault(deployment.spec.key, upcoming)
        return PooledLLM(self.pool, deployment, lambda: self._lengths(deployment))

    def variant(self, llm: PooledLLM, spec: LLMSpec) -> PooledLLM:
        """Another configuration, sized for the same work as `llm`."""
        deployment = self.resolver.deployment(spec)
        return PooledLLM(self.pool, deployment, lambda: self._lengths(llm.deployment))

    def provenance(self, info: EngineInfo, spec: LLMSpec | None = None) -> dict[str, Any]:
        """A server's driver is not known, nor that of a host where a launcher may have gone."""
        launcher = self.settings.launcher if spec else self.pool.oracle_launcher
        remote = capabilities_of(info.backend).is_server or may_leave_host(launcher)
        gpus = self.pool.gpus if not remote and info.device != "cpu" else ()
        return provenance(info, spec, next((gpu.driver for gpu in gpus if gpu.driver), None))

    def release(self, keep: LLMSpec | None = None) -> None:
        self.pool.release([self._resolved.get(keep.key, keep.key)] if keep else [])

    def close(self) -> None:
        self.release()
        self.resolver.close()

    def bind(self, deployment: Deployment, task: Task) -> tuple[Task, Key | None]:
        """The task fitted to this deployment, and the key of its reference if it needs one.

        That is of the export's own oracle, if it is recorded or about to be.
        """
        bound, keys = self._fitted(deployment, task)
        own = keys[1:] and (self.settings.record or self.references.find(keys[1]))
        return bound, keys[bool(own)] if keys else None

    def keys(self, deployment: Deployment, task: Task) -> list[Key]:
        """Of the original's oracle and then, where there can be one, of the export's own."""
        return self._fitted(deployment, task)[1]

    def _fitted(self, deployment: Deployment, task: Task) -> tuple[Task, list[Key]]:
        if (task, deployment.spec.key) not in self._bound:
            prints = self.pool.fingerprints
            context = Context(
                deployment, self._datasets, prints, self.settings.cache, self.progress
            )
            bound = task.bind(context)
            spec, folder = deployment.spec, Path(deployment.model_dir)
            key = key_of(spec.name, folder, bound, prints, spec.oracle)
            keys = [key] if key else []
            if key and deployment.has_own_oracle and not bound.against_original:
                export = prints.model(Path(deployment.weights_dir)) | {"tokenizer": ""}
                keys.append(key.dequantised(digest([export, deployment.cache])))
            old, record = task.earlier, self.settings.record
            if old and not (old.outdated and record) and not any(map(self._peek, keys)):
                earlier = self._fitted(deployment, old)
                bound, keys = earlier if any(map(self._peek, earlier[1])) else (bound, keys)
            self._bound[task, deployment.spec.key] = bound, keys
        return self._bound[task, deployment.spec.key]

    def _siblings(self, deployment: Deployment, spec: LLMSpec) -> Iterator[tuple[Task, Key]]:
        """The selected tasks on this engine. One that cannot be bound fails in its own test."""
        for task in filter(None, self._upcoming.get(spec.key, [])):
            with suppress(TrtllmError):
                bound, key = self.bind(deployment, task)
                if key:
                    yield bound, key

    def _lengths(self, deployment: Deployment) -> RequiredLengths | None:
        """The lengths to size an engine for, when all its work is known beforehand."""
        if None in self._upcoming.get(deployment.spec.key, [None]):
            return None
        keys = [key for _, key in self._siblings(deployment, deployment.spec)]
        known = [found for key in keys if (found := required_lengths(self._peek(key)))]
        return reduce(add, known) if known else None

    def _peek(self, key: Key) -> Reference | None:
        with suppress(TrtllmError):
            return self.references.find(key)
        return None

    def _needs(self, first: Need) -> list[Need]:
        """With those of the other selected tests that the same oracle serves."""
        found, ours = {first.key.stem: first}, _oracle_of(first.deployment.spec, first.key)
        for spec in self._expected.values():
            with suppress(TrtllmError):
                if (spec.model, spec.checkpoint) != ours[:2]:
                    continue
                deployment = self.resolver.deployment(spec)
                for task, key in self._siblings(deployment, spec):
                    if _oracle_of(deployment.spec, key) == ours:
                        need = Need.of(deployment, task, key)
                        had = found.setdefault(key.stem, need)
                        found[key.stem] = replace(had, dtypes=sorted({*had.dtypes, *need.dtypes}))
        return list(found.values())

    def record(self, need: Need) -> None:
        """And with it what the model's other tests lack, so that the oracle loads once."""
        if not self._peek(need.key):
            self._permit_new_reference(need)
        first, *others = self._needs(need)
        # Never wait for another run's lock while holding GPUs that it may be waiting for.
        self.pool.release_gpus()
        with self.references.guard(need.key.model, f"recording {need.key.model}"):
            if need.is_met(self._peek(need.key)):
                return
            due = [one for one in others if not one.is_met(self._peek(one.key))]
            with self.oracle(need.deployment, need.key) as oracle, ExitStack() as whole:
                about = sorted(one.key.stem for one in (first, *others))
                journal = self.journal([about, oracle.info.device, oracle.info.versions])
                whole.enter_context(oracle.resuming(journal, self.progress, need.key.model))
                find_paths(oracle, [one for one in (first, *due) if not self._peek(one.key)])
                self._record(oracle, first, f"1 of {1 + len(due)}")
                for number, other in enumerate(due, 2):
                    with suppress(TrtllmError):
                        self._record(oracle, other, f"{number} of {1 + len(due)}")

    def record_original(self, need: Need) -> None:
        """Add the original model's logprobs to those of an export's own references that lack them.

        The export's oracle has ended by now, so the two models are never in memory together.
        """

        def lacks_original(candidate: Need) -> bool:
            reference = self._peek(candidate.key)
            return reference is not None and original_weights.are_missing(
                candidate.task, reference, candidate.deployment
            )

        self.pool.release_gpus()
        with self.references.guard(need.key.model, f"recording {need.key.model}"):
            if not lacks_original(need):
                return
            with self.oracle(need.deployment) as oracle:
                for due in filter(lacks_original, self._needs(need)):
                    reference = self.references.find(due.key)
                    assert reference
                    title = f"{due.key.task} on the original model"
                    print(f"\nrecording {due.key.model} {title}", file=self.progress, flush=True)
                    complete = original_weights.record(oracle, due.task, reference)
                    self.references.save(due.key, complete)
                    self.recorded.setdefault(due.key.stem, [])

    def model_change(self, deployment: Deployment, key: Key) -> ModelChange | None:
        """Return how the model's own files have changed since its references were recorded."""
        fingerprint, spec = self.pool.fingerprints.model, deployment.spec
        namesakes = []
        for other in self._expected.values():
            if other.name == spec.name and other.model_id != spec.model_id:
                # One that cannot be found fails in its own test.
                with suppress(TrtllmError):
                    namesakes.append(fingerprint(self.resolver.model_dir(other)))
        model = fingerprint(Path(deployment.model_dir))
        return model_change(self.references, key, model, namesakes)

    def _permit_new_reference(self, need: Need) -> list[str]:
        """Raise unless this run may record the model as it is now, and return notices for it."""
        change = self.model_change(need.deployment, need.key)
        if change and not self.settings.update:
            raise change.error()
        return [change.notice()] if change else []

    @contextmanager
    def oracle(self, deployment: Deployment, key: Key | None = None) -> Iterator[WorkerOracle]:
        if deployment.spec.oracle == "engine":
            yield TrustedEngine(self.pool.running(deployment.spec) or self.pool.load(deployment))
            return
        with self.pool.oracle(for_oracle(deployment, bool(key and key.is_dequantised))) as loaded:
            yield WorkerOracle(loaded)

    def _record(self, oracle: WorkerOracle, need: Need, place: str) -> None:
        key, spec = need.key, need.deployment.spec
        old = self.references.find(key)
        notices = [] if old else self._permit_new_reference(need)
        print(f"\nrecording {key.model} {key.task}", file=self.progress, flush=True)
        made = self.provenance(oracle.info, spec if spec.oracle == "engine" else None)
        if spec.oracle == "engine":
            made |= {"run": self.run, "spec": spec.key}
        journal = self.journal([key.stem, oracle.info.device, oracle.info.versions])
        with oracle.resuming(journal, self.progress, f"{key.task} ({place})"):
            self.references.save(key, completed(oracle, need, old, made))
        self.recorded[key.stem] = notices

    def recorded_from(self, reference: Reference, spec: LLMSpec) -> bool:
        """Return whether this very run recorded the reference from the engine of `spec`."""
        source = reference.provenance.get("run"), reference.provenance.get("spec")
        return source == (self.run, spec.key)

    def journal(self, about: Any) -> Path:
        """Where the finished pieces of this work are, until all of it is done."""
        return self.settings.cache / "unfinished" / digest(about)


def _oracle_of(spec: LLMSpec, key: Key) -> tuple[Any, ...]:
    """Equal for the references that one loaded oracle can record."""
    trusted = spec.key if spec.oracle == "engine" else None
    own = key.fingerprint.get("export")
    return spec.model, spec.checkpoint, spec.revision, spec.name, trusted, own


def required_lengths(reference: Reference | None) -> RequiredLengths | None:
    stored = reference.facts.get("demand") if reference else None
    return RequiredLengths(**stored) if stored else None


def key_of(
    name: str, folder: Path, task: Task, prints: Fingerprints, oracle: str = "transformers"
) -> Key | None:
    """Where a bound task's reference for the model in `folder` is, if it needs one."""
    identity = task.identity()
    if identity is None:
        return None
    parts = {part: digest(value) for part, value in identity.items()}
    if oracle != "transformers":
        parts["oracle"] = oracle
    secret, logged = digest(["secret", identity], 64), task.request_log is not None
    return Key(name, task.name, prints.model(folder) | parts, secret, logged)
