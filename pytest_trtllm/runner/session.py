"""Everything that one pytest process keeps for its run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any, TextIO

from ..core.capabilities import capabilities_of
from ..core.deployment import Deployment, RequiredLengths
from ..core.errors import StaleReference, TrtllmError
from ..core.frozen import digest, thaw
from ..core.llm import EngineInfo
from ..core.settings import Settings
from ..core.spec import LLMSpec
from ..runtime.handles import PooledLLM, TrustedEngine, WorkerOracle
from ..runtime.launcher import may_leave_host
from ..runtime.pool import Pool
from ..runtime.resolver import Resolver, for_oracle
from ..store.datasets import Datasets
from ..store.fingerprints import Fingerprints
from ..store.models import Models
from ..store.references import Key, Reference, References, baselines_of
from ..tasks import signatures
from ..tasks.task import Context, Task
from .flow import covered_by_own_oracle
from .provenance import provenance


class Session:
    def __init__(self, settings: Settings, progress: TextIO, controller: int | None = None) -> None:
        self.settings = settings
        self.progress = progress
        self.models = Models(settings, progress)
        self.pool = Pool(settings, progress, controller)
        self.resolver = Resolver(self.pool, self.models)
        self.references = References(settings.references, progress)
        # By each new reference's stem, what users must know of it.
        self.recorded: dict[str, list[str]] = {}
        self._datasets = Datasets(settings, progress)
        self._upcoming: dict[str, list[Task | None]] = {}
        self._resolved: dict[str, str] = {}
        self._bound: dict[tuple[Task, str], tuple[Task, list[Key]]] = {}

    def expect(self, spec: LLMSpec, task: Task | None) -> None:
        """Note a selected test. `task` is None for a test whose work is only known as it runs."""
        self._upcoming.setdefault(spec.key, []).append(task)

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
        remote = capabilities_of(info.backend).is_server or may_leave_host(self.settings.launcher)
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
            self._bound[task, deployment.spec.key] = bound, keys
        return self._bound[task, deployment.spec.key]

    def _siblings(self, deployment: Deployment) -> Iterator[tuple[Task, Key]]:
        """The selected tasks on this engine. One that cannot be bound fails in its own test."""
        for task in filter(None, self._upcoming.get(deployment.spec.key, [])):
            with suppress(TrtllmError):
                bound, key = self.bind(deployment, task)
                if key:
                    yield bound, key

    def _lengths(self, deployment: Deployment) -> RequiredLengths | None:
        """The lengths to size an engine for, when all its work is known beforehand."""
        if None in self._upcoming.get(deployment.spec.key, [None]):
            return None
        found = [required_lengths(self._peek(key)) for _, key in self._siblings(deployment)]
        known = list(filter(None, found))
        return reduce(add, known) if known else None

    def _peek(self, key: Key) -> Reference | None:
        with suppress(TrtllmError):
            return self.references.find(key)
        return None

    def _due(self, deployment: Deployment, task: Task, key: Key) -> bool:
        found = self._peek(key)
        return not found or signatures.lacking(task, found, deployment.shape)

    def record(self, deployment: Deployment, task: Task, key: Key) -> None:
        """Record this reference, and with the same oracle those that the engine's tests lack.

        That way the engine loads once, after the oracle has made way.
        """
        if not self._peek(key):
            self._model_changes(deployment, key)
        missing = {
            k.stem: (t, k)
            for t, k in self._siblings(deployment)
            if k.is_dequantised == key.is_dequantised and self._due(deployment, t, k)
        }
        # Never wait for another run's lock while holding GPUs that it may be waiting for.
        self.pool.release_gpus()
        with self.references.guard(key.model, f"recording {key.model}"):
            if not self._due(deployment, task, key):
                return
            with self.oracle(deployment, key) as oracle:
                self._record(oracle, deployment, task, key)
                for other, other_key in missing.values():
                    with suppress(TrtllmError):
                        if self._due(deployment, other, other_key):
                            self._record(oracle, deployment, other, other_key)

    def _model_changes(self, deployment: Deployment, key: Key) -> list[str]:
        """A new reference of changed weights passes whatever they are, so say what it replaces."""
        of_model = self.pool.fingerprints.model(Path(deployment.model_dir))
        others = self.references.others(key)
        changes = {path: [part for part in others[path] if part in of_model] for path in others}
        if not changes or not all(changes.values()):
            return []
        nearest = min(others, key=lambda path: len(others[path]))
        changed = f"the {' and '.join(changes[nearest])} of {key.model} changed since {nearest}"
        if self.settings.strict:
            raise StaleReference(
                f"{changed}, and --trtllm-strict forbids recording over that. To test the change, "
                "name the new files as the checkpoint; if it is intended, record without the flag"
            )
        lost = ", ".join(baselines_of(nearest))
        return [
            f"{changed}, so {key.task} was recorded anew, and this run says nothing of that change"
            + (lost and f". These baselines no longer apply: {lost}")
        ]

    @contextmanager
    def oracle(self, deployment: Deployment, key: Key | None = None) -> Iterator[WorkerOracle]:
        if deployment.spec.oracle == "engine":
            yield TrustedEngine(self.pool.running(deployment.spec) or self.pool.load(deployment))
            return
        with self.pool.oracle(for_oracle(deployment, bool(key and key.is_dequantised))) as loaded:
            yield WorkerOracle(loaded)

    def _record(self, oracle: WorkerOracle, deployment: Deployment, task: Task, key: Key) -> None:
        """Whatever it lacks: all of it, or only its signatures."""
        reference = self.references.find(key)
        notices = [] if reference else self._model_changes(deployment, key)
        print(f"\nrecording {key.model} {key.task}", file=self.progress, flush=True)
        reference = reference or self._rows(oracle, deployment, task, key)
        if signatures.lacking(task, reference, deployment.shape):
            reference = signatures.record(oracle, task, reference, deployment.shape)
        self.references.save(key, reference)
        self.recorded[key.stem] = notices

    def _rows(
        self, oracle: WorkerOracle, deployment: Deployment, task: Task, key: Key
    ) -> Reference:
        oracle.lengths.clear()
        recording = task.record(oracle)
        lengths = {"demand": RequiredLengths.of(oracle.lengths)} if oracle.lengths else {}
        spec, trusted = deployment.spec, deployment.spec.oracle == "engine"
        made = self.provenance(oracle.info, spec if trusted else None)
        made["oracle"] = "a trusted engine" if trusted else "transformers"
        made["revision"] = spec.revision
        covered = covered_by_own_oracle(deployment) if key.is_dequantised else {}
        facts = thaw({**recording.facts, **lengths, **covered})
        return Reference(thaw(recording.rows), facts, made)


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
    return Key(name, task.name, prints.model(folder) | parts)
