"""Resolving a spec into a deployment, which adds its real backend, folders and model shape."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..core.capabilities import with_rounding
from ..core.deployment import Deployment
from ..core.spec import LLMSpec
from ..formats.checkpoints import with_checkpoint
from ..formats.model_config import read_end_ids, read_shape, read_weights
from ..formats.model_kinds import check_same_pooling, read_pooling
from ..store.checkpoint_files import has_tokenizer
from ..store.models import Models
from .conflicts import check_layout, check_pooling
from .pool import Pool

# Raise this whenever the same config would give other random weights.
_SYNTHESIS = 3


class Resolver:
    """Turns specs into deployments, and downloads or makes the files that they need."""

    def __init__(self, pool: Pool, models: Models) -> None:
        self.pool = pool
        self.models = models
        self._deployments: dict[str, Deployment] = {}
        self._synthetic = ExitStack()

    def model_dir(self, spec: LLMSpec) -> Path:
        """Return the folder of the spec's model, downloaded or given random weights if need be."""
        folder = self.models.locate(spec.model, spec.revision, weights=not spec.no_weights)
        return self._random_weights(spec, folder) if spec.no_weights else folder

    def deployment(self, spec: LLMSpec) -> Deployment:
        """Return the deployment of a spec, which is resolved only on the first call.

        Whatever can be refused without the weights is refused before they are downloaded.
        """
        if spec.key not in self._deployments:
            resolved = replace(spec, backend=self.pool.backend(spec.backend, spec.launcher))
            config_folder = self.models.locate(spec.model, spec.revision, weights=False)
            pooling = read_pooling(spec.model, config_folder)
            if pooling:
                check_pooling(resolved, pooling)
            shape = read_shape(config_folder)
            shape = replace(shape, layers=min(shape.layers, spec.layers or shape.layers))
            check_layout(resolved, shape)
            self.pool.place(resolved)
            model = self.model_dir(spec)
            weights = self.models.locate(spec.checkpoint) if spec.checkpoint else model
            resolved = with_checkpoint(resolved, weights)
            check_layout(resolved, shape)
            if pooling:
                check_same_pooling(pooling, weights)
            script = self.pool.settings.convert_script
            deployment = Deployment(
                spec=resolved,
                shape=replace(shape, end_ids=read_end_ids(model, weights)),
                model_dir=str(model),
                weights_dir=str(weights),
                original=read_weights(model),
                weights=read_weights(weights),
                tokenizer_dir=str(weights if has_tokenizer(weights) else model),
                convert_script=str(script) if script else None,
                pooling=pooling,
            )
            self._deployments[spec.key] = deployment if pooling else with_rounding(deployment)
        return self._deployments[spec.key]

    def _random_weights(self, spec: LLMSpec, source: Path) -> Path:
        """Return a cached model folder with random weights for the config in `source`."""

        def build(folder: Path) -> None:
            """Have a worker write the model with random weights into a new folder of the cache."""
            arguments = (str(source), spec.layers, spec.trust_remote_code, str(folder))
            with self.pool.file_worker(spec) as process:
                process.remove_if_orphaned(folder)
                process.call("synthesize", *arguments, doing="making weights", phase="load")

        config = self.pool.fingerprints.config(source)
        recipe = {"no_weights": _SYNTHESIS, "config": config, "layers": spec.layers}
        entry = self.pool.cache.hold(spec.name, recipe, build)
        self._synthetic.enter_context(entry.lock)
        return entry.folder

    def close(self) -> None:
        """Unlock the folders of random weights, so that the cache may evict them."""
        self._synthetic.close()


def for_oracle(deployment: Deployment, dequantised: bool = False) -> Deployment:
    """Return the deployment as the oracle runs it: with the model's own tokenizer and end ids.

    It has the model's own weights too, unless `dequantised` asks for those of the checkpoint. A
    derived checkpoint then brings its own config as well.
    """
    model, shape = deployment.model_dir, deployment.shape
    if dequantised and deployment.spec.derived:
        shape = read_shape(Path(deployment.weights_dir))
    shape = replace(shape, end_ids=read_end_ids(Path(model), Path(model)))
    with_model_files = replace(deployment, shape=shape, tokenizer_dir=model)
    return with_model_files if dequantised else with_model_files.unquantised()
