"""The `audit` task: which requests it sends, and when it loads the oracle."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from ...core import validation as check
from ...core.deployment import Deployment
from ...core.errors import ConfigError
from ...core.generation import Prompt, Request
from ...core.llm import LLM, EngineInfo
from ...core.precision import Precision
from ...core.sampling import OutputConfig, SamplingConfig
from ...core.verdict import Finding
from ...formats.prompts import PromptRow, read_prompts
from ...gates.rules import note
from ...store.references import Reference
from .. import images as image_prompts
from ..precision import covered_by_own_oracle, uncovered_precision
from ..prompted import Prompted, Samples, bundled_clips, prompt_rows, prompts_path
from ..task import DATA, Context, JudgeInputs, Measurements
from . import rules, stages
from .evidence import AuditRun
from .scoring import LOGPROBS, Scoring, cut_short, not_finite, replies_of

STEPS = 96
# Fewer prompts than this are sent several times, with other seeds.
USUAL_REQUESTS = 48
_BUNDLED = "audit.jsonl"
# For a vision-language model, up to one in this many of the bundled requests has images.
_REQUESTS_PER_IMAGE = 4


class Audit(Prompted):
    """Has the engine sample from `prompts`, and the oracle score those tokens. Nothing is recorded.

    Each request generates `max_new_tokens`, past any end token. `requests` is how many are sent:
    by default one for each prompt, and at least 48. `name` names the check in reports.
    """

    gate = "audit"
    loads_oracle = True
    takes_files = True
    # Whether to use the bundled prompts with images. None uses them if the model takes images.
    images: bool | None = False

    def __init__(
        self,
        prompts: Sequence[Prompt | PromptRow],
        *,
        max_new_tokens: int = STEPS,
        requests: int | None = None,
        name: str = "audit",
    ) -> None:
        rows = prompt_rows(prompts)
        count = max(len(rows), USUAL_REQUESTS) if requests is None else _checked_count(requests)
        if count < len(rows):
            raise ConfigError(
                f"requests is {count}, which would leave out some of the {len(rows)} prompts; "
                "raise it, or choose fewer prompts with samples"
            )
        super().__init__(rows, name, SamplingConfig(max_new_tokens=max_new_tokens))
        self.requests = list(islice(cycle(self.requests), count))

    @classmethod
    def bundled(
        cls, *, max_new_tokens: int = STEPS, requests: int | None = None, images: bool | None = None
    ) -> Audit:
        """Return the task on the 48 bundled prompts, or with fewer `requests` on the first ones.

        For a vision-language model, prompts with images take the place of the last quarter, unless
        `images` is False. A speech model gets the bundled clips instead.
        """
        image_prompts.check_setting(images)
        rows = read_prompts(DATA / _BUNDLED, "all")
        if requests is not None:
            rows = rows[: _checked_count(requests)]
        task = cls(rows, max_new_tokens=max_new_tokens, requests=requests)
        task.images = images
        task.on_clips = partial(cls._clips, max_new_tokens, requests, images)
        return task

    @classmethod
    def _clips(cls, max_new_tokens: int, requests: int | None, images: bool | None) -> Audit:
        """Return the task on the bundled clips. If `images` is True, binding it is an error."""
        task = cls(bundled_clips(max_new_tokens)[:requests], requests=requests)
        task.images = images
        return task

    def prepare(self, context: Context) -> None:
        """Remember the deployment, and how to load its oracle. No reference needs a fingerprint."""
        self._context = context
        sampling = self.requests[0].sampling
        self._image_requests = image_prompts.bundled_requests(
            context.deployment, self.images, sampling
        )

    def _images_for(self, llm: LLM) -> tuple[Sequence[Request], str]:
        """Return the bundled requests with images that this engine gets, and why any are left out.

        If the user asked for images they are always sent, so that an engine refuses them.
        """
        info, bundled = llm.info, self._image_requests
        if not bundled or self.images:
            return bundled, ""
        steps = bundled[0].sampling.max_new_tokens
        lengths = (len(llm.prompt_ids(request)) + steps for request in bundled)
        if reason := image_prompts.reason_to_leave_out(info, lengths):
            return [], reason
        kept = [request for request in bundled if not image_prompts.is_known_to_fail(info, request)]
        return kept, image_prompts.why_known_to_fail(info) if len(kept) < len(bundled) else ""

    def _ending_with(self, image_requests: Sequence[Request]) -> list[Request]:
        """Return the task's requests, with these in the place of the last quarter."""
        added = list(islice(cycle(image_requests), len(self.requests) // _REQUESTS_PER_IMAGE))
        return [*self.requests[: len(self.requests) - len(added)], *added]

    def obstacle(self, info: EngineInfo, inputs: JudgeInputs) -> str | None:
        """Return why this engine cannot be audited, or None if it can."""
        deployment = self._context.deployment
        if deployment.spec.oracle == "engine":
            return "an audit needs the model in transformers, and this row has `oracle: engine`"
        if info.best_logprobs(LOGPROBS) is None:
            return f"an audit needs logprobs, and the engine gives none{info.flag('logprobs')}"
        if unknown := _precision_beyond_oracle(deployment, info.precision).quantized:
            return (
                f"the oracle cannot round the model as this engine does ({unknown[0]}), so it "
                "cannot tell that rounding from a fault; use drift with a baseline"
            )
        if deployment.spec.derived and not deployment.oracle_can_simulate:
            return (
                f"the oracle cannot load the derived checkpoint {deployment.weights_dir}; name the "
                "Hugging Face folder that it was made from as the model, and leave derived out"
            )
        return None

    def requests_for(self, info: EngineInfo, planned: Sequence[Request] = ()) -> list[Request]:
        """Return the requests as this engine gets them: sampled and seeded, if it can do that.

        Sampled text is more varied than greedy text, which loops, and so tests more of the model.
        `planned` takes the place of the task's own requests, if it is given.
        """
        planned = planned or self.requests
        can_sample = "temperature" in info.features
        output = OutputConfig(logprobs=info.best_logprobs(LOGPROBS))
        requests = []
        # A greedy engine would answer a repeated prompt alike, which is no further evidence.
        for index, request in enumerate(planned if can_sample else dict.fromkeys(planned)):
            sampling = replace(
                request.sampling,
                temperature=1.0 if can_sample else None,
                seed=index + 1 if can_sample and "seed" in info.features else None,
                ignore_eos="ignore_eos" in info.features,
            )
            requests.append(replace(request, sampling=sampling, output=output))
        return requests

    def measure(self, llm: LLM, inputs: JudgeInputs) -> AuditRun:
        """Have the engine generate, and the oracle score its tokens.

        Loading the oracle unloads an engine whose GPU it needs, so that comes last, unless the
        engine is a server that runs on its own.
        """
        info, context = llm.info, self._context
        image_requests, left_out = self._images_for(llm)
        requests = self.requests_for(info, self._ending_with(image_requests))
        assert context.load_oracle
        with ExitStack() as loaded:
            oracle = None
            if context.deployment.spec.url:
                oracle = loaded.enter_context(context.load_oracle())
                # This spares the server's client the import of transformers, which takes seconds.
                requests = [
                    replace(request, known_ids=oracle.prompt_ids(request)) for request in requests
                ]
            outputs = llm.generate(requests)
            replies = replies_of(requests, outputs)
            invalid = not_finite(replies) or cut_short(requests, outputs, info.end_ids)
            if invalid or not replies:
                return AuditRun(invalid=invalid)
            scoring = Scoring(
                oracle or loaded.enter_context(context.load_oracle()),
                context.deployment,
                info.precision,
                _precision_beyond_oracle(context.deployment, info.precision).lowest,
                requests[0].output.logprobs or 0,
                inputs.alpha,
                context.search_seconds,
            )
            run = stages.scored(scoring, replies, is_greedy=requests[0].sampling.greedy)
        return replace(run, left_out=left_out)

    def judge(self, measured: Measurements, inputs: JudgeInputs) -> list[Finding]:
        """Return what the audit's rules find in the measurements."""
        dtype = _precision_beyond_oracle(self._context.deployment, measured.info.precision).lowest
        audited = rules.Audited(measured.output, dtype, measured.shape.is_moe, inputs.alpha)
        return [*stages.judge(audited), note(measured.output.left_out)]


def _checked_count(requests: int) -> int:
    """Return the setting `requests`, or raise ConfigError if no audit could pass with it."""
    check.whole("requests", requests, least=rules.LEAST_REQUESTS)
    return requests


def _precision_beyond_oracle(deployment: Deployment, precision: Precision) -> Precision:
    """Return an engine's precision without the quantisation that its oracle reproduces."""
    if not deployment.oracle_can_simulate:
        return precision
    return uncovered_precision(Reference((), covered_by_own_oracle(deployment), {}), precision)


def from_config(
    base: Path,
    *,
    prompts: str | None = None,
    samples: Samples = None,
    requests: int | None = None,
    max_new_tokens: int = STEPS,
    images: bool | None = None,
) -> Audit:
    """Return the `audit` suite's task, on the file `prompts` or else on the bundled prompts.

    The file is relative to the folder `base`, and `samples` says how many of its prompts to use.
    `images` says whether the bundled prompts include those with images.
    """
    image_prompts.check_setting(images, prompts)
    path = prompts_path(base, prompts, samples, _BUNDLED)
    if prompts is None:
        return Audit.bundled(max_new_tokens=max_new_tokens, requests=requests, images=images)
    return Audit.from_file(path, samples, max_new_tokens=max_new_tokens, requests=requests)
