"""Judging tasks inside the test's own process, where a worker each would cost seconds."""

import io
from contextlib import nullcontext
from dataclasses import replace

from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.core.precision import DTYPES
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.pool.resolver import for_oracle
from pytest_trtllm.runner import acceptance, planning
from pytest_trtllm.runner.flow import examine
from pytest_trtllm.store.bundled import bundled
from pytest_trtllm.store.datasets import Datasets
from pytest_trtllm.store.fingerprints import Fingerprints
from pytest_trtllm.store.references import Reference, References
from pytest_trtllm.tasks.drift import finer_floors, original_weights, signatures
from pytest_trtllm.tasks.precision import covered_by_own_oracle
from pytest_trtllm.tasks.task import Context, JudgeInputs

from . import models

# As in a config of thirty tests, which is no kinder to a subtle fault than suites/quick.yaml.
ALPHA = 0.01 / 40


def key_of(folder, name, task):
    return planning.key_of(name, folder, task, Fingerprints(Settings().cache))


def context_of(deployment, datasets=None, oracle_memory=None):
    settings, progress = Settings(datasets=datasets), io.StringIO()
    prints = Fingerprints(settings.cache)

    def load_oracle():
        weights = for_oracle(deployment, deployment.oracle_can_simulate)
        return nullcontext(LocalOracle(weights, memory=oracle_memory))

    return Context(
        deployment,
        Datasets(settings, progress),
        prints,
        settings.cache,
        progress,
        load_oracle,
    )


class LocalOracle:
    """Fewer `dtypes` make recording quicker."""

    def __init__(self, deployment, dtypes=DTYPES, memory=None):
        from pytest_trtllm.backends.oracle.backend import OracleBackend

        self.backend = OracleBackend(deployment, memory)
        self.dtypes = dtypes

    def generate(self, requests, dtype="float32"):
        return self.backend.generate_in(requests, dtype)

    def __getattr__(self, name):
        return getattr(self.backend, name)


class Bench:
    """One task on one model. With `name`, the reference is the one that we ship under it.

    With a `checkpoint`, it is that one's own.
    """

    def __init__(self, folder, task, *, name=None, dtypes=("float32",), datasets=None, **fields):
        self.folder, oracle_memory = folder, fields.pop("oracle_memory", None)
        plain = models.deployment(folder, **{"dtype": "float32", **fields})
        if own := "checkpoint" in fields:
            plain = models.with_weights(plain, fields["checkpoint"])
        self.deployment = plain
        deployment = replace(plain, spec=task.spec_for(plain.spec))
        self.spec = deployment.spec
        self.task = task.bind(context_of(deployment, datasets, oracle_memory))
        if self.task.identity() is None:
            self.reference = Reference((), {}, {})
        elif name:
            key = key_of(folder, name, self.task)
            self.reference = References([bundled("references")]).find(key)
            assert self.reference, f"no bundled reference {key.stem}"
        else:
            recording = self.task.record(oracle := LocalOracle(deployment, dtypes))
            facts = {**recording.facts, **(covered_by_own_oracle(deployment) if own else {})}
            self.reference = Reference(thaw(recording.rows), thaw(facts), {})
            if signatures.are_missing(self.task, self.reference, deployment.shape):
                self.reference = signatures.record(oracle, self.task, self.reference, plain.shape)
            if finer_floors.are_missing(self.task, self.reference):
                self.reference = finer_floors.record(oracle, self.task, self.reference, deployment)
            if original_weights.are_missing(self.task, self.reference, deployment):
                original = LocalOracle(deployment.unquantised())
                self.reference = original_weights.record(original, self.task, self.reference)

    def engine(self, fault=None, options=None, **fields):
        from pytest_trtllm.backends.transformers.backend import TransformersBackend

        options = {**self.spec.options, **(options or {}), **({"fault": fault} if fault else {})}
        spec = replace(self.spec, options=options, **fields)
        found = self.deployment if spec.checkpoint else models.deployment(self.folder)
        return TransformersBackend(replace(found, spec=spec))

    def examine(self, llm, baseline=None, accepting=False):
        """`baseline` is an earlier run's candidate."""
        stored = baseline and Reference(thaw(baseline.rows), thaw(baseline.facts), {})
        return examine(llm, self.task, JudgeInputs(self.reference, stored, ALPHA, accepting))

    def judge(self, llm, baseline=None):
        return self.examine(llm, baseline).verdict()

    def accept(self, llm, reason=None):
        """Return the run as a baseline, or None if it is refused, and the verdict on it."""
        review = acceptance.review(llm, self.examine(llm, accepting=True), reason)
        return review.candidate, decide(self.task.gate, review.findings)

    def verdict(self, fault=None, options=None, **fields):
        return self.judge(self.engine(fault, options, **fields))
