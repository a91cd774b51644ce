"""The stores, workers and plan that one pytest process keeps for its whole run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any, TextIO

from ..core.capabilities import capabilities_of
from ..core.deployment import Deployment
from ..core.frozen import digest
from ..core.llm import EngineInfo
from ..core.settings import Settings
from ..core.spec import LLMSpec
from ..pool.handles import PooledLLM, TrustedEngine, WorkerOracle
from ..pool.launcher import may_leave_host
from ..pool.placement import oracle_capacity
from ..pool.pool import Pool
from ..pool.resolver import Resolver, for_oracle
from ..store.checkpoint_files import weights_gib
from ..store.datasets import Datasets
from ..store.models import Models
from ..store.references import Key, References
from ..tasks.task import Context, Task
from .cases import Case
from .checkpoint.comparison import CheckpointComparison
from .flow import EarlyRun
from .planning import Plan
from .provenance import provenance
from .reference_agreement import Agreement

# On CPUs, a larger model takes the oracle too long for work that nobody asked for.
LARGEST_ON_CPU_GIB = 4
# The key under which a provenance has the digest of the checkpoint's files.
CHECKPOINT_FILES = "checkpoint files"


class Session:
    """Everything that the checks of one pytest process share. It does not depend on pytest.

    `progress` is the stream for progress bars. `controller` is the process id of the xdist
    controller, if there is one. `run` identifies the run, and is the same in all its xdist workers.
    """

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
        self.plan = Plan(self.references, self._task_context, recording=settings.record)
        # The notices for users about each reference that this process recorded, by its key's stem.
        self.recorded: dict[str, list[str]] = {}
        # How well the installed oracle reproduced each doubted reference, by its checksum.
        self.tested_references: dict[str, Agreement] = {}
        # The runs whose own tests have not begun yet, by their bound task.
        self.early_runs: dict[Task, EarlyRun] = {}
        self._datasets = Datasets(settings, progress)
        self._resolved_keys: dict[str, str] = {}

    def _task_context(self, deployment: Deployment) -> Context:
        """Return the stores and folders that a task may use to prepare itself for a deployment."""
        fingerprints, cache = self.pool.fingerprints, self.settings.cache
        return Context(
            deployment,
            self._datasets,
            fingerprints,
            cache,
            self.progress,
            load_oracle=partial(self._oracle_of_engine, deployment),
            search_seconds=self.settings.search_timeout,
            oracle_obstacle=partial(self.oracle_obstacle, deployment),
            load_engine=self.llm,
        )

    def oracle_obstacle(self, deployment: Deployment) -> str | None:
        """Return why the oracle should not be loaded only to explain a verdict, or else None."""
        if deployment.spec.oracle == "engine":
            return "the row has `oracle: engine`"
        gib = weights_gib(Path(deployment.model_dir))
        gpus = () if deployment.spec.device == "cpu" else self.pool.gpus
        if may_leave_host(self.pool.oracle_launcher) and not gpus:
            return "it would have to wait for another host"
        if gib > max(oracle_capacity(gpus), LARGEST_ON_CPU_GIB):
            return (
                f"the model's {gib:.0f} GiB do not fit on a GPU here, and CPUs would take too long"
            )
        return None

    @contextmanager
    def _oracle_of_engine(self, deployment: Deployment) -> Iterator[WorkerOracle]:
        """Load the oracle on the weights that the engine runs, for the length of the block."""
        with self.pool.oracle(for_oracle(deployment, deployment.oracle_can_simulate)) as loaded:
            oracle = WorkerOracle(loaded)
            oracle.show_progress(self.progress, deployment.spec.name)
            yield oracle

    def expect(self, spec: LLMSpec, task: Task | None) -> None:
        """Add a selected test to the plan. `task` is None if it is only known as the test runs."""
        self.plan.add(spec, task)

    def bind(self, deployment: Deployment, task: Task) -> tuple[Task, Key | None]:
        """Return the task fitted to the deployment, and the key of the reference to judge it by.

        The key is None for a task that needs no reference.
        """
        bound = self.plan.bound(deployment, task)
        return bound.task, self.plan.key_in_force(bound)

    def keys(self, deployment: Deployment, task: Task) -> list[Key]:
        """Return the keys of a task's references: the original model's, then any of the export."""
        return self.plan.bound(deployment, task).keys

    def resolved(self, spec: LLMSpec) -> LLMSpec:
        """Return the spec with the backend "auto" replaced by the one that it stands for.

        Any other backend is left as it is, and need not be installed.
        """
        if capabilities_of(spec.backend).stands_for:
            return replace(spec, backend=self.pool.backend(spec.backend, spec.launcher))
        return spec

    def misfit(self, case: Case) -> str | None:
        """Return why this run's backend cannot run a test, or None if it can."""
        if not case.backends:
            return None
        backend = self.pool.backend(case.spec.backend, case.spec.launcher)
        if backend in case.backends:
            return None
        return f"needs the backend {' or '.join(case.backends)}, not {backend}"

    def llm(self, spec: LLMSpec) -> PooledLLM:
        """Return a handle to the engine of `spec`. The engine loads when it is first used."""
        deployment = self.resolver.deployment(spec)
        is_first_use = spec.key not in self._resolved_keys
        if is_first_use and any(task.loads_oracle for task in self.plan.tasks(spec)):
            self.pool.start_oracle_ahead(deployment)
        self._resolved_keys[spec.key] = deployment.spec.key
        self.plan.add_alias(spec, deployment.spec)
        return PooledLLM(self.pool, deployment, lambda: self.plan.lengths(deployment))

    def variant(self, llm: PooledLLM, spec: LLMSpec) -> PooledLLM:
        """Return a handle to the engine of another `spec`, sized for the same tests as `llm`."""
        deployment = self.resolver.deployment(spec)
        return PooledLLM(self.pool, deployment, lambda: self.plan.lengths(llm.deployment))

    @contextmanager
    def oracle(self, deployment: Deployment, key: Key | None = None) -> Iterator[WorkerOracle]:
        """Load the oracle that records the reference of `key`, for the length of the block.

        That is float32 transformers on the original weights, or on an export's dequantised weights
        if the key is of its own reference. With `oracle: engine` it is the engine itself.
        """
        if deployment.spec.oracle == "engine":
            yield TrustedEngine(self.pool.running(deployment.spec) or self.pool.load(deployment))
            return
        dequantised = key is not None and key.is_dequantised
        with self.pool.oracle(for_oracle(deployment, dequantised)) as loaded:
            yield WorkerOracle(loaded)

    def journal(self, work: Any) -> Path:
        """Return the folder that keeps the finished pieces of a job, so that it can be resumed.

        `work` is any JSON value that identifies the job.
        """
        return self.settings.cache / "unfinished" / digest(work)

    def provenance(self, info: EngineInfo, spec: LLMSpec | None = None) -> dict[str, Any]:
        """Return the date, device, versions and options of an engine, or of the oracle if no spec.

        The GPU driver is left out for a server, and where a launcher may have gone to another host.
        """
        launcher = self.pool.launcher(spec) if spec else self.pool.oracle_launcher
        is_remote = capabilities_of(info.backend).is_server or may_leave_host(launcher)
        gpus = () if is_remote or info.device == "cpu" else self.pool.gpus
        driver = next((gpu.driver for gpu in gpus if gpu.driver), None)
        return provenance(info, spec, driver)

    def provenance_with_files(self, llm: PooledLLM) -> dict[str, Any]:
        """Return an engine's provenance, with digests of its model's and checkpoint's files.

        The digests show when the files have changed under the same name.
        """
        record = self.provenance(llm.info, llm.spec)
        fingerprints = self.pool.fingerprints
        record["model files"] = digest(fingerprints.model(Path(llm.deployment.model_dir)), 8)
        if llm.spec.checkpoint:
            path = Path(llm.deployment.weights_dir)
            fingerprint = fingerprints.model(path) if path.is_dir() else fingerprints.file(path)
            record[CHECKPOINT_FILES] = digest(fingerprint, 8)
        return record

    def release(self, *keep: LLMSpec) -> None:
        """Unload every engine, except those of the specs in `keep`."""
        self.pool.release([self._resolved_keys.get(spec.key, spec.key) for spec in keep])

    def close(self) -> None:
        """Unload every engine, and let the cache evict any random weights that this run made."""
        self.release()
        self.resolver.close()
