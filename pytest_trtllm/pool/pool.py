"""The workers of one pytest process. The engine of each distinct spec is loaded once."""

from __future__ import annotations

import shlex
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TextIO

from ..core.capabilities import Capabilities, capabilities_of, chosen_backend
from ..core.deployment import Deployment, Gpu
from ..core.errors import ConfigError, TrtllmError, Unsupported
from ..core.generation import Request
from ..core.llm import EngineInfo
from ..core.sampling import SamplingConfig
from ..core.settings import Settings
from ..core.spec import LLMSpec
from ..formats.engine_config import read_engine_config
from ..store.checkpoint_files import weights_gib
from ..store.engines import EngineCache
from ..store.fingerprints import Fingerprints
from . import known_bugs, leases, placement
from .devices import visible_gpus
from .idle import IdleWorker, StartedWorker
from .launcher import may_leave_host, oracle_launcher
from .process import WorkerProcess
from .sizing import with_fitted_limits


@dataclass(frozen=True)
class LoadedWorker:
    """An engine or oracle that is running in a worker. Closing `resources` stops it."""

    process: WorkerProcess
    info: EngineInfo
    deployment: Deployment
    resources: ExitStack


@dataclass(frozen=True)
class EngineStart:
    """One start of an engine, for the report. `built` says that it was not in the cache."""

    spec: str
    seconds: float
    built: bool


class Pool:
    """Starts workers on leased GPUs, and keeps the loaded engines until they are released.

    `controller` is the process id of the xdist controller, if there is one. `loads` lists the
    engine starts that are not reported yet, and `seconds_waited` is the total wait for GPUs.
    """

    def __init__(self, settings: Settings, progress: TextIO, controller: int | None = None) -> None:
        self.settings = settings
        self.progress = progress
        self.controller = controller
        self.cache = EngineCache(settings.cache, settings.cache_size)
        self.fingerprints = Fingerprints(settings.cache)
        self.loads: list[EngineStart] = []
        self.seconds_waited = 0.0
        self._loaded: dict[str, LoadedWorker] = {}
        self._idle = IdleWorker()
        self._failed: dict[str, TrtllmError] = {}
        self._backends: dict[tuple[str, ...], str] = {}
        self.oracle_launcher = oracle_launcher(settings)

    @cached_property
    def gpus(self) -> list[Gpu]:
        """The GPUs that this run may use on this host."""
        return visible_gpus()

    def launcher(self, spec: LLMSpec) -> Sequence[str]:
        """Return the launcher of a spec's engine: the spec's own, or else that of the run."""
        return spec.launcher or self.settings.launcher

    def backend(self, name: str, launcher: Sequence[str] = ()) -> str:
        """Return the backend that `name` stands for, and raise if its engine is not installed.

        With a launcher, which is the run's unless one is given, a worker is asked, as its
        environment may differ from ours.
        """
        capabilities = capabilities_of(name)
        launcher = launcher or self.settings.launcher
        if not launcher or not (capabilities.stands_for or capabilities.package):
            return chosen_backend(name)
        key = (name, *launcher)
        if key not in self._backends:
            worker = self._worker(_without_gpus(launcher), launcher)
            with self._failing_once(f"backend {key}"), worker as process:
                chosen = process.call("chosen_backend", name, doing="starting", phase="load")
            self._backends[key] = chosen
        return self._backends[key]

    def place(self, spec: LLMSpec) -> placement.Placement:
        """Return the GPUs that an engine needs, or raise Unavailable if this host lacks them."""
        gpus = () if placement.avoids_gpus(spec) else self.gpus
        return placement.for_engine(spec, gpus, may_leave_host(self.launcher(spec)))

    @contextmanager
    def _failing_once(self, key: str) -> Iterator[None]:
        """Remember an error of the block under `key`, and raise it at once on any later attempt.

        A start that fails may have taken an hour to do so. The message stays the same, so that
        reports give it once for all the tests that it stopped.
        """
        if failure := self._failed.get(key):
            raise type(failure)(str(failure))
        try:
            yield
        except TrtllmError as error:
            self._failed[key] = error
            raise

    @contextmanager
    def _worker(
        self, where: placement.Placement, launcher: Sequence[str], *, waits: bool = True
    ) -> Iterator[WorkerProcess]:
        """Start a worker through `launcher`, and keep it and its GPUs until the block ends.

        Unless it `waits`, a worker whose GPUs are not free starts without any.
        """
        if where.count != 0:
            # It may have the GPUs that this one needs.
            self._idle.stop()
        with ExitStack() as resources:
            if where.count is None:
                # The launcher may well wait for the GPUs that it gave to our last engine.
                self.release_gpus()
                lease = None
            elif waits:
                started, run = time.monotonic(), self.controller
                lease = leases.acquire(where.candidates, where.count, self.release_gpus, run)
                self.seconds_waited += time.monotonic() - started
            else:
                lease = leases.acquire_if_free(where.candidates, where.count) or leases.Lease()
            if lease:
                resources.callback(lease.release)
            settings = replace(self.settings, launcher=launcher)
            process = WorkerProcess(settings, lease, where.ranks, self.controller)
            resources.callback(process.stop)
            yield process

    def _engine_worker(self, spec: LLMSpec) -> AbstractContextManager[WorkerProcess]:
        """Return a context that gives a worker under the engine's launcher, on its GPUs.

        The embedded engine needs the libraries that the oracle has imported, so it takes over the
        idle worker if that suits it.
        """
        where, launcher = self.place(spec), self.launcher(spec)
        shares_worker = Capabilities.of(spec).shares_worker()
        worker = self._idle.take_if(
            lambda idle: shares_worker and idle.serves(spec, launcher) and idle.is_at(where)
        )
        return worker.until_exit() if worker else self._worker(where, launcher)

    @contextmanager
    def _oracle_worker(
        self, spec: LLMSpec, where: placement.Placement, launcher: Sequence[str], waits: bool
    ) -> Iterator[WorkerProcess]:
        """Give the idle worker if it suits, or else a new one, and leave it idle after the block.

        A job that never `waits` for its GPUs can do without them, so it suits any placement.
        """
        worker = self._idle.take_if(
            lambda idle: (
                idle.serves(spec, launcher)
                and not idle.ran_engine
                and (idle.is_at(where) or not waits)
            )
        )
        with ExitStack() as resources:
            if worker:
                process = resources.enter_context(worker.until_exit())
            else:
                process = resources.enter_context(self._worker(where, launcher, waits=waits))
                process.call("become_oracle", doing="starting", phase="load")
            yield process
            self._idle.keep_if_unloaded(StartedWorker(process, resources.pop_all(), spec, launcher))

    def file_worker(self, spec: LLMSpec) -> AbstractContextManager[WorkerProcess]:
        """Return a context that gives a worker in the oracle's environment, with a GPU if free.

        It makes the spec's random weights or compares its files. The engine is judged by those
        results, so the engine's libraries must not shape them.
        """
        launcher = self.oracle_launcher
        if spec.device == "cpu" or may_leave_host(launcher) or not self.gpus:
            return self._oracle_worker(spec, _without_gpus(launcher), launcher, waits=True)
        where = placement.for_oracle(spec, 0, self.gpus, may_leave_host=False)
        return self._oracle_worker(spec, where, launcher, waits=False)

    def start_oracle_ahead(self, deployment: Deployment) -> None:
        """Start the oracle's worker on free GPUs of this host, to import while an engine generates.

        Nothing happens if the engine needs GPUs too, or the oracle would wait or run elsewhere.
        """
        spec, launcher = deployment.spec, self._oracle_launcher_for(deployment.spec)
        is_local = spec.device != "cpu" and not may_leave_host(launcher)
        if not (placement.avoids_gpus(spec) and is_local and self.gpus) or self._idle.is_kept:
            return
        gib = weights_gib(Path(deployment.model_dir))
        where = placement.for_oracle(spec, gib, self.gpus, may_leave_host=False)
        # An error comes up again when the oracle is needed.
        with suppress(TrtllmError), ExitStack() as resources:
            process = resources.enter_context(self._worker(where, launcher, waits=False))
            if process.gpus:
                process.call("become_oracle", True, doing="starting", phase="load")
                self._idle.keep(StartedWorker(process, resources.pop_all(), spec, launcher))

    def _oracle_launcher_for(self, spec: LLMSpec) -> Sequence[str]:
        """Return the launcher of a spec's oracle, which depends on that of its engine."""
        return oracle_launcher(replace(self.settings, launcher=self.launcher(spec)))

    def running(self, spec: LLMSpec) -> LoadedWorker | None:
        """Return the spec's engine if it is loaded and alive, or else None."""
        loaded = self._loaded.get(spec.key)
        if loaded and not loaded.process.alive:
            self._unload(spec.key)
            return None
        return loaded

    def load(self, deployment: Deployment) -> LoadedWorker:
        """Start a worker and load an engine in it, after building that if it is not cached."""
        key = deployment.spec.key
        # The time spent waiting for GPUs is no part of the load.
        started = time.monotonic() - self.seconds_waited
        with self._failing_once(key), ExitStack() as resources:
            process = resources.enter_context(self._engine_worker(deployment.spec))
            deployment, built = self._prepare(process, deployment, resources)
            if built:
                # Only an exit gives back the memory that a build took.
                process.stop()
                process.start()
            info = process.call("load", deployment, doing="loading", phase="load")
            if deployment.spec.warmup:
                warm_up = [Request((0,) * 8, SamplingConfig(max_new_tokens=4))]
                process.call("generate", warm_up, doing="warming up", phase="load")
            self._loaded[key] = LoadedWorker(process, info, deployment, resources.pop_all())
        self.loads.append(EngineStart(key, time.monotonic() - self.seconds_waited - started, built))
        return self._loaded[key]

    def load_instead(self, deployment: Deployment) -> LoadedWorker:
        """Unload every other engine and load this one, in the last one's worker if possible.

        Engines of the `transformers` backend with one rank and no quantisation take turns in one
        worker. They give back their memory without an exit, and starting a worker is slow.
        """
        spec = deployment.spec
        if not Capabilities.of(spec).shares_worker():
            self.release()
            return self.load(deployment)
        key = f"shared {spec.device} {spec.launcher}"
        self.release([key])
        shared = self._loaded.get(key)
        if not shared or not shared.process.alive:
            self.release()
            self._loaded[key] = self.load(deployment)
            del self._loaded[spec.key]
            return self._loaded[key]
        deployment = _placed(deployment, shared.process)
        info = shared.process.call("load", deployment, doing="loading", phase="load")
        self._loaded[key] = replace(shared, info=info, deployment=deployment)
        return self._loaded[key]

    @contextmanager
    def engine_dir(self, deployment: Deployment) -> Iterator[Path]:
        """Build the engine if need be, and give its folder, which stays cached during the block."""
        spec = deployment.spec
        with ExitStack() as resources:
            with self._failing_once(f"build {spec.key}"), self._engine_worker(spec) as process:
                built, _ = self._prepare(process, deployment, resources)
            if not built.engine_dir and not spec.checkpoint:
                raise Unsupported(f"the {spec.backend} backend has no engine to build")
            yield Path(built.engine_dir or built.weights_dir)

    def _prepare(
        self, process: WorkerProcess, deployment: Deployment, resources: ExitStack
    ) -> tuple[Deployment, bool]:
        """Size the deployment for its worker, and get the built engine if its backend needs one.

        Return the completed deployment, and whether the engine had to be built. It stays in the
        cache until `resources` is closed.
        """
        deployment = _placed(deployment, process)
        recipe = process.call("recipe", deployment, doing="starting", phase="load")
        if recipe is None:
            return deployment, False
        source = self.fingerprints.model(Path(deployment.weights_dir))
        content = {**recipe, "backend": deployment.spec.backend, "source": source}

        def build(folder: Path) -> None:
            """Have the worker build the engine into a new folder of the cache."""
            print(f"\nbuilding {deployment.spec.name} {deployment.spec.label}", file=self.progress)
            process.remove_if_orphaned(folder)
            process.call("build", deployment, str(folder), doing="building", phase="load")

        entry = self.cache.hold(deployment.spec.name, content, build)
        resources.enter_context(entry.lock)
        engine = read_engine_config(entry.folder)
        return replace(deployment, engine_dir=str(entry.folder), built=engine), entry.built

    @contextmanager
    def oracle(self, deployment: Deployment) -> Iterator[LoadedWorker]:
        """Load the oracle in a worker, check it, and keep it loaded until the block ends."""
        spec = deployment.spec
        gib = weights_gib(Path(deployment.model_dir))
        gpus = () if spec.device == "cpu" else self.gpus
        launcher = self._oracle_launcher_for(spec)
        with ExitStack() as resources:
            with self._failing_once(f"oracle {spec.key}"):
                if spec.device != "cpu" and not gpus and not launcher:
                    self._require_place_for_oracle(spec)
                where = placement.for_oracle(spec, gib, gpus, may_leave_host(launcher))
                worker = self._oracle_worker(spec, where, launcher, waits=True)
                process = resources.enter_context(worker)
                deployment = replace(deployment, scratch_dir=str(process.scratch))
                memory = self.settings.oracle_memory
                info = process.call(
                    "load_oracle", deployment, memory, doing="loading the oracle", phase="load"
                )
                _check_oracle(process, info, deployment)
            yield LoadedWorker(process, info, deployment, resources)

    def _require_place_for_oracle(self, spec: LLMSpec) -> None:
        """Refuse to run the oracle unasked on the CPUs of what may be a cluster's login node."""
        if may_leave_host(self.launcher(spec)):
            named = "the row's launcher" if spec.launcher else "--trtllm-launcher"
            raise ConfigError(
                f"this host has no GPU for the oracle, and {named} is for the engine "
                "alone, as it chooses the engine's Python environment. Say where the oracle runs: "
                "on a GPU node, as with --trtllm-oracle-launcher='srun --gpus 1', or on this "
                f"host's CPUs with --trtllm-oracle-launcher={shlex.quote(sys.executable)}"
            )

    def release_gpus(self) -> None:
        """Unload every engine that may be using a GPU."""
        for key in [key for key, loaded in self._loaded.items() if loaded.process.has_gpus]:
            self._unload(key)

    def release(self, keep: Collection[str] = ()) -> None:
        """Unload every engine whose spec's key is not in `keep`. With no key, no worker is left."""
        for key in [key for key in self._loaded if key not in keep]:
            self._unload(key, may_idle=bool(keep))
        if not keep:
            self._idle.stop()

    def _unload(self, key: str, may_idle: bool = False) -> None:
        """Shut down the engine that is loaded under `key`, stop its worker and free its GPUs.

        With `may_idle`, an embedded engine's worker is left for the model's next one.
        """
        loaded = self._loaded.pop(key)
        spec = loaded.deployment.spec
        with loaded.resources, suppress(TrtllmError):
            loaded.process.call("close", doing="shutting down", phase="close")
            if may_idle and Capabilities.of(spec).shares_worker():
                resources, launcher = loaded.resources.pop_all(), self.launcher(spec)
                worker = StartedWorker(loaded.process, resources, spec, launcher, ran_engine=True)
                self._idle.keep_if_unloaded(worker)


def _without_gpus(launcher: Sequence[str]) -> placement.Placement:
    """Return the placement of a worker that needs no GPU. A launcher may still give it some."""
    return placement.Placement(None if may_leave_host(launcher) else 0)


def _check_oracle(process: WorkerProcess, info: EngineInfo, deployment: Deployment) -> None:
    """Refuse an oracle whose transformers is known to be wrong, or that fails its own checks."""
    version = info.versions["transformers"]
    if bug := known_bugs.known_bug(version, Path(deployment.model_dir), self_checked=True):
        reason = f"it {bug.description}, which {bug.fixed} fixed"
    else:
        reason = process.call("check_itself", doing="loading the oracle", phase="load")
    if reason:
        raise known_bugs.unfit_oracle(version, deployment.spec.name, reason)


def _placed(deployment: Deployment, process: WorkerProcess) -> Deployment:
    """Return the deployment with its worker's GPUs and scratch folder, and limits to fit them."""
    return with_fitted_limits(
        replace(deployment, gpus=process.gpus, scratch_dir=str(process.scratch))
    )
