"""From a spec to a deployment: the backend, the folders and the model's shape."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..core.deployment import Deployment
from ..core.spec import LLMSpec
from ..formats.checkpoints import with_checkpoint
from ..formats.model_config import read_end_ids, read_shape, read_weights
from ..formats.model_kinds import check_generates_text
from ..store.checkpoint_files import has_tokenizer
from ..store.models import Models
from .conflicts import check_layout
from .pool import Pool

# Raise this whenever the same config would give other random weights.
_SYNTHESIS = 3


class Resolver:
    def __init__(self, pool: Pool, models: Models) -> None:
        self.pool = pool
        self.models = models
        self._deployments: dict[str, Deployment] = {}
        self._synthetic = ExitStack()

    def model_dir(self, spec: LLMSpec) -> Path:
        folder = self.models.locate(spec.model, spec.revision, weights=not spec.no_weights)
        return self._random_weights(spec, folder) if spec.no_weights else folder

    def deployment(self, spec: LLMSpec) -> Deployment:
        """Whatever can be refused without the weights is refused before they are fetched."""
        if spec.key not in self._deployments:
            resolved = replace(spec, backend=self.pool.backend(spec.backend))
            config_folder = self.models.locate(spec.model, spec.revision, weights=False)
            check_generates_text(spec.model, config_folder)
            shape = read_shape(config_folder)
            shape = replace(shape, layers=min(shape.layers, spec.layers or shape.layers))
            check_layout(resolved, shape)
            self.pool.place(resolved)
            model = self.model_dir(spec)
            weights = self.models.locate(spec.checkpoint) if spec.checkpoint else model
            resolved = with_checkpoint(resolved, weights)
            check_layout(resolved, shape)
            script = self.pool.settings.convert_script
            self._deployments[spec.key] = Deployment(
                spec=resolved,
                shape=replace(shape, end_ids=read_end_ids(model, weights)),
                model_dir=str(model),
                weights_dir=str(weights),
                original=read_weights(model),
                weights=read_weights(weights),
                tokenizer_dir=str(weights if has_tokenizer(weights) else model),
                convert_script=str(script) if script else None,
            )
        return self._deployments[spec.key]

    def _random_weights(self, spec: LLMSpec, source: Path) -> Path:
        def build(folder: Path) -> None:
            arguments = (str(source), spec.layers, spec.trust_remote_code, str(folder))
            with self.pool.cpu_worker() as process:
                process.remove_if_orphaned(folder)
                process.call("synthesize", *arguments, doing="making weights", phase="load")

        config = self.pool.fingerprints.config(source)
        recipe = {"no_weights": _SYNTHESIS, "config": config, "layers": spec.layers}
        held = self.pool.cache.hold(spec.name, recipe, build)
        self._synthetic.enter_context(held.lock)
        return held.folder

    def close(self) -> None:
        self._synthetic.close()


def for_oracle(deployment: Deployment, dequantised: bool = False) -> Deployment:
    """With nothing of the checkpoint but, if `dequantised`, its numbers."""
    model = deployment.model_dir
    shape = replace(deployment.shape, end_ids=read_end_ids(Path(model), Path(model)))
    found = replace(deployment, shape=shape, tokenizer_dir=model)
    return found if dequantised else found.unquantised()
