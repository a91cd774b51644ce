"""The task of the `parity` suite, which has two engines decode the same tokens."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...core import validation as check
from ...core.errors import ConfigError, Inconclusive, TrtllmError
from ...core.generation import Request
from ...core.llm import LLM, EngineInfo
from ...core.sampling import SamplingConfig
from ...core.spec import LLMSpec
from ...core.verdict import Finding
from ...formats.prompts import PromptRow, read_prompts
from ...store.progress import progress_bar
from ...store.references import Reference
from ..filler import Filler
from ..prompted import Prompted, Samples, prompts_path
from ..task import Context, JudgeInputs, Measurements
from . import judging, measure
from .identity import require_two_engines
from .judging import ParityRun
from .twins import STEPS, TwinMaker


class Parity(Prompted):
    """Compares an engine with another one, on the prompts in `rows` and on lists to copy.

    `against` is the other engine's row or URL, as the user wrote it. Planning looks it up, and
    calls `between`. `ask_oracle` says whether the oracle is to say which engine is nearer to it.
    """

    gate = "parity"
    loads_oracle = True

    def __init__(
        self,
        rows: Sequence[PromptRow],
        *,
        against: str | None = None,
        max_new_tokens: int = STEPS,
        ask_oracle: bool | None = None,
    ) -> None:
        name = f"parity-{against}" if against and "://" not in against else "parity"
        super().__init__(rows, name, SamplingConfig(max_new_tokens=max_new_tokens))
        self.against, self.ask_oracle = against, ask_oracle
        self.names = ("", "")

    def between(self, name: str, other_name: str, other: LLMSpec) -> Parity:
        """Return a copy of the task that compares the engine called `name` with that of `other`."""
        paired = copy.copy(self)
        paired.names = name, other_name
        paired.counterpart = self.spec_for(other)
        return paired

    def prepare(self, context: Context) -> None:
        """Find the other engine's files, and refuse it if it proves to be the engine under test."""
        if self.counterpart is None or context.load_engine is None:
            raise ConfigError("parity needs another engine; set `against` in the config")
        self._other = context.load_engine(self.counterpart)
        self._context = context
        # Only now is it known what `auto` stands for, in the dtype and in the backend.
        specs = [
            replace(deployment.spec, dtype=deployment.declared_precision.dtype)
            for deployment in (context.deployment, self._other.deployment)
        ]
        require_two_engines(*specs, names=self.names)

    def planned(self, reference: Reference) -> Sequence[Request]:
        """Return no requests, as this task has no reference whose rows they could belong to."""
        return ()

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why the engine under test cannot be compared, or None if it can."""
        return _obstacle(self.names[0], info)

    def measure(self, llm: LLM, inputs: JudgeInputs) -> ParityRun:
        """Run the engine under test, then the other one, and then perhaps the oracle.

        Each may unload the one before it to get its GPUs, so none is used again after its turn.
        """
        other, shape = self._other, llm.deployment.shape
        maker = TwinMaker(llm, Filler.of(llm))
        pairs = maker.of_prompts(self.requests) + maker.of_lists(_max_length(llm, other))
        # Each of the two engines decodes the first twins, and then the second.
        with progress_bar(self.progress, self.name, 4) as bar:
            pairs, first = measure.lead(llm, self.names[0], pairs, bar.update)
            bar.update()
            if obstacle := _obstacle(self.names[1], other.info):
                raise Inconclusive("\n".join((obstacle, *other.info.notes)))
            run = ParityRun(pairs, (first, measure.follow(other, self.names[1], pairs, bar.update)))

        stages = judging.stages_of(pairs, run.engines, shape, inputs.alpha)
        if step := judging.first_difference(judging.steps_of(stages)):
            run = replace(run, texts=other.token_texts(choice.token for choice in step.choices))
        wants_oracle = step is not None if self.ask_oracle is None else self.ask_oracle
        return self._with_oracle(run) if wants_oracle else run

    def _with_oracle(self, run: ParityRun) -> ParityRun:
        """Return the run with the oracle's logprobs, or with the reason why it gave none."""
        context = self._context
        assert context.load_oracle
        assert context.oracle_obstacle
        reason = None if self.ask_oracle else context.oracle_obstacle()
        if not reason:
            try:
                with context.load_oracle() as oracle:
                    return replace(run, oracle=measure.score(oracle, run.pairs))
            except TrtllmError as error:
                reason = str(error).strip().partition("\n")[0]
        return replace(run, no_oracle=f"the oracle cannot say which is nearer: {reason}")

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Return the findings on the difference between the two engines."""
        return judging.judge(measured.output, measured.shape, inputs.alpha)


def _obstacle(name: str, info: EngineInfo) -> str | None:
    """Return why an engine cannot be compared, or None if it gives token ids and logprobs."""
    if {"token_ids", "logprobs"} <= set(info.features):
        return None
    return (
        f"{name} does not give token ids with logprobs, and texts alone cannot tell rounding from "
        "a fault; use the `similarity` suite or a scored task"
    )


def _max_length(llm: LLM, other: LLM) -> int | None:
    """Return the longest request that both engines are known to take, without loading the other."""
    limits = [llm.info.max_seq_len, llm.deployment.shape.max_positions]
    for spec in (llm.deployment.spec, other.deployment.spec):
        limits += [spec.max_seq_len, spec.max_input_len]
        if not spec.options.get("enable_chunked_prefill"):
            limits.append(spec.max_num_tokens)
    return min(filter(None, limits), default=None)


def from_config(
    base: Path,
    *,
    against: str | None = None,
    prompts: str | None = None,
    samples: Samples = None,
    max_new_tokens: int = STEPS,
    ask_oracle: bool | None = None,
) -> Parity:
    """Return the `parity` suite's task, on the file `prompts` or else on the bundled prompts.

    The file is relative to the folder `base`, and `samples` says how many of its prompts to use.
    """
    return Parity(
        read_prompts(prompts_path(base, prompts, samples, "short.jsonl"), samples),
        against=check.checked("against", against, str | None),
        max_new_tokens=max_new_tokens,
        ask_oracle=check.checked("ask_oracle", ask_oracle, bool | None),
    )
