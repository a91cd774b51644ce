"""An export and its original, as an object in the parent. No engine is loaded."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from ..core.deployment import Deployment
from ..core.frozen import digest, thaw
from ..core.llm import EngineInfo
from ..core.quantization import TensorFault
from ..formats.text import read_json_object
from .handles import PooledLLM
from .pool import Pool
from .resolver import for_oracle

# Raise this whenever the same files and text would give other figures.
_MEASURING = 1


class ExportHandle(PooledLLM):
    def __init__(self, pool: Pool, deployment: Deployment) -> None:
        super().__init__(pool, deployment, lambda: None)

    @property
    def info(self) -> EngineInfo:
        precision = self.deployment.declared_precision
        return EngineInfo(backend="transformers", device="", precision=precision, features=())

    def tensors(self) -> tuple[int, Sequence[TensorFault]]:
        """How many matrices were compared, and the faults."""
        found = self.deployment
        folders = found.model_dir, found.original.stored, found.weights_dir, found.weights.stored
        return _compared(self._pool, *folders, found.shape)

    def on_text(
        self, passages: Sequence[str], tokens: int
    ) -> tuple[Sequence[TensorFault], Sequence[Mapping[str, float]]]:
        """The faults of its static scales, and each passage's figures. Two models must load."""
        pool, deployment = self._pool, for_oracle(self.deployment, dequantised=True)

        def build(folder: Path) -> None:
            with pool.oracle(deployment) as loaded:
                doing = "measuring the export"
                found = loaded.process.call("cost", passages, tokens, doing=doing, phase="load")
            (folder / "cost.json").write_text(json.dumps({"found": thaw(found)}))

        models = [
            pool.fingerprints.model(Path(f)) for f in (deployment.model_dir, deployment.weights_dir)
        ]
        recipe = {"cost": _MEASURING, "models": models, "cache": deployment.cache_dtype}
        held = pool.cache.hold(self.spec.name, recipe | {"text": digest([passages, tokens])}, build)
        with held.lock:
            faults, rows = read_json_object(held.folder / "cost.json")["found"]
        return [TensorFault(**fault) for fault in faults], rows


@lru_cache(maxsize=256)
def _compared(pool: Pool, *arguments: object) -> tuple[int, Sequence[TensorFault]]:
    with pool.cpu_worker() as process:
        return process.call("compare_tensors", *arguments, doing="comparing tensors", phase="load")
