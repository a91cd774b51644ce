"""Comparing a checkpoint with its original model in a worker, with no engine loaded.

Results are cached on disk by the content of the files, as they are asked for before every check.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.deployment import Deployment
from ..core.frozen import digest, thaw
from ..core.llm import EngineInfo
from ..core.quantization import Quantization, Scope, Stretch, TensorFault
from ..core.shards import safetensors_files
from ..formats.text import read_json_object
from .handles import PooledLLM
from .pool import Pool
from .resolver import for_oracle

# Raise these whenever the same files would give other faults, or the same text other metrics.
_COMPARING = 2
_MEASURING = 2


class ExportHandle(PooledLLM):
    """What a task that needs no engine gets in its place: a checkpoint and its original."""

    def __init__(self, pool: Pool, deployment: Deployment) -> None:
        super().__init__(pool, deployment, lambda: None)

    @property
    def info(self) -> EngineInfo:
        """A description with the checkpoint's declared precision and no features. Nothing loads."""
        precision = self.deployment.declared_precision
        return EngineInfo(backend="transformers", device="", precision=precision, features=())

    def tensors(self, scope: Scope) -> tuple[int, Sequence[TensorFault]]:
        """Compare the checkpoint's tensors with the original's, as far as `scope` says.

        Return the number of matrices that were compared, and the faults.
        """
        deployment = self.deployment
        original_format = deployment.original.stored
        checkpoint_format = deployment.weights.stored
        if scope == "components" and checkpoint_format.unknown:
            # What such a checkpoint did not quantise can still be read.
            checkpoint_format = Quantization()
        shape = deployment.shape
        arguments = (
            deployment.model_dir,
            original_format,
            deployment.weights_dir,
            checkpoint_format,
            shape,
            scope,
        )

        def compare() -> Any:
            """Run the comparison in a worker, on its GPU if it has one, and return the answer."""
            with self._pool.file_worker(deployment.spec) as process:
                on_gpu, doing = bool(process.gpus), "comparing tensors"
                return process.call(
                    "compare_tensors", *arguments, on_gpu, doing=doing, phase="load"
                )

        inputs = {"tensors": _COMPARING, "scope": scope, "layers": shape.layers}
        matrices, faults = self._cached(inputs, compare)
        return matrices, [TensorFault(**fault) for fault in faults]

    def on_text(
        self, passages: Sequence[str], tokens: int
    ) -> tuple[Sequence[TensorFault], Sequence[Stretch]]:
        """Run the export and its original on the passages, each cut to `tokens` tokens.

        Return the faults of the export's static scales, and the metrics for each stretch of text.
        """
        deployment = for_oracle(self.deployment, dequantised=True)

        def measure() -> Any:
            """Load the oracle on the export's weights, and return what it measures on the text."""
            with self._pool.oracle(deployment) as loaded:
                doing = "measuring the export"
                return loaded.process.call("cost", passages, tokens, doing=doing, phase="load")

        text = digest([passages, tokens])
        inputs = {"cost": _MEASURING, "cache": deployment.cache_dtype, "text": text}
        faults, stretches = self._cached(inputs, measure)
        scale_faults = [TensorFault(**fields) for fields in faults]
        return scale_faults, [Stretch(**fields) for fields in stretches]

    def _cached(self, inputs: Mapping[str, Any], compute: Callable[[], Any]) -> Any:
        """Return the result of `compute` as JSON values, cached by these files and `inputs`."""

        def build(folder: Path) -> None:
            """Compute the result, and write it into a new folder of the cache."""
            (folder / "result.json").write_text(json.dumps({"result": thaw(compute())}))

        folders = self.deployment.model_dir, self.deployment.weights_dir
        recipe = {**inputs, "models": [self._content(Path(folder)) for folder in folders]}
        entry = self._pool.cache.hold(self.spec.name, recipe, build)
        with entry.lock:
            return read_json_object(entry.folder / "result.json")["result"]

    def _content(self, folder: Path) -> dict[str, str]:
        """Return the model's fingerprint, extended to the files that only its index lists."""
        fingerprints = self._pool.fingerprints
        fingerprint = fingerprints.model(folder)
        shards = [fingerprints.file(path) for path in safetensors_files(folder)]
        return fingerprint | {"shards": digest(shards)}
