"""Comparing a checkpoint's config and tokenizer with its model's, before any engine loads."""

from __future__ import annotations

from contextlib import ExitStack
from functools import cache
from pathlib import Path

from ...core.deployment import Deployment
from ...core.verdict import Finding
from ...pool.pool import Pool
from .config import config_difference
from .text import text_difference


class CheckpointComparison:
    """Compares the config and the tokenizer of each checkpoint with its model's, once a process."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._differences: dict[tuple[object, ...], list[Finding]] = {}

    def differences(self, deployment: Deployment) -> list[Finding]:
        """Return hard failures for a tokenizer or config that differs from the model's."""
        spec = deployment.spec
        model, checkpoint = Path(deployment.model_dir), Path(deployment.weights_dir)
        if model.resolve() == checkpoint.resolve():
            return []
        key = model, checkpoint, spec.trust_remote_code, spec.derived
        if key not in self._differences:
            with ExitStack() as stack:
                # Both comparisons need transformers only at times, and then share one worker.
                worker = cache(lambda: stack.enter_context(self._pool.file_worker(spec)))
                findings = [
                    compare(worker, deployment) for compare in (text_difference, config_difference)
                ]
            self._differences[key] = [finding for finding in findings if finding]
        return self._differences[key]
