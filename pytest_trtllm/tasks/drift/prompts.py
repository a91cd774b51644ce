"""The `drift` suite: drift on a list of prompts, the user's own or the bundled short ones."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from ...core.capabilities import Capabilities
from ...core.credentials import contains_token
from ...core.generation import Prompt, Request
from ...core.llm import EngineInfo, Oracle
from ...core.sampling import SamplingConfig
from ...formats.prompts import PromptRow, read_prompts
from ...store.references import Reference
from .. import images as image_prompts
from .. import length_boundaries
from ..filler import Item
from ..prompted import Prompted, Samples, bundled_clips, name_of, prompt_rows, prompts_path
from ..task import DATA, Context, JudgeInputs, Recording
from . import oracle_paths, sparse
from .comparison import StageComparison
from .plan import BlockPlan, Coverage, Stage
from .task import DriftTask
from .workload import Workload, has_room

# A little more than a cache block, so that an unbroken decode always crosses one.
STEPS = 36
_IMAGES = "images"
_IMAGES_DIAGNOSIS = (
    "with images only: decoding, resizing or normalising them, the vision tower, the connector, or "
    "a cache that mixes them up"
)


class Drift(Prompted, DriftTask):
    """Compares the engine's next-token probabilities on `prompts` with the oracle's.

    Each prompt is decoded greedily for `max_new_tokens`, past any end token. `name` names the
    reference.
    """

    needs_crossings = True
    probed = True
    takes_files = True
    # Whether to add the bundled prompts with images. None adds them if the model takes images.
    images: bool | None = False
    # The requests that were added for those prompts, which come last.
    image_requests: Sequence[Request] = ()
    # Whether to add long prompts for a model with sparse attention. None is for the user's prompts.
    adds_long_prompts: bool | None = None
    # The indices of the requests that were added so, which follow the short ones.
    long_indices = range(0)
    # Whether the last text prompt gets a batch of its own.
    sends_one_alone = False

    def __init__(
        self,
        prompts: Sequence[Prompt | PromptRow],
        *,
        max_new_tokens: int = STEPS,
        name: str = "drift",
    ) -> None:
        sampling = SamplingConfig(max_new_tokens=max_new_tokens, ignore_eos=True)
        super().__init__(prompt_rows(prompts), name, sampling)
        self._sampling = sampling
        if self.model_kind:
            # A transcript is as long as its clip, and may rightly end within the first cache block.
            self.needs_crossings = False

    @classmethod
    def short(cls, *, max_new_tokens: int = STEPS, images: bool | None = None) -> Drift:
        """Return the task on the bundled prompts: short ones, in several languages and code.

        A vision-language model also gets prompts with images, unless `images` is False, and one
        with sparse attention a few long ones. A speech model gets the bundled clips instead.
        """
        image_prompts.check_setting(images)
        task = cls(read_prompts(DATA / "short.jsonl"), max_new_tokens=max_new_tokens, name="short")
        task.sends_one_alone = task.adds_long_prompts = True
        task.images = images
        task.on_clips = partial(
            cls._clips, None if max_new_tokens == STEPS else max_new_tokens, images
        )
        return task

    @classmethod
    def _clips(cls, max_new_tokens: int | None, images: bool | None) -> Drift:
        """Return the task on the bundled clips. If `images` is True, binding it is an error."""
        task = cls(bundled_clips(max_new_tokens), name="clips")
        task.images = images
        return task

    def prepare(self, context: Context) -> None:
        """Add any bundled long prompts and images, and fingerprint what a reference depends on."""
        deployment, short_count = context.deployment, len(self.requests)
        if self.adds_long_prompts:
            long_requests = sparse.long_requests(deployment.shape, self._sampling)
            self.requests = [*self.requests, *long_requests]
        self.unprobed = self.long_indices = range(short_count, len(self.requests))
        self.image_requests = image_prompts.bundled_requests(
            deployment, self.images, self._sampling
        )
        self.requests = [*self.requests, *self.image_requests]
        super().prepare(context)

    def with_fewer_additions(self, bound: Drift) -> Iterator[Drift]:
        """Yield copies of this task without some of what `bound`, its prepared copy, added unasked.

        Those with the most requests come first. A stored reference may be for one of them.
        """
        image_settings = [self.images]
        if bound.image_requests and not self.images:
            image_settings.append(False)
        long_settings = [self.adds_long_prompts]
        if bound.long_indices:
            long_settings.append(False)
        for images, adds_long_prompts in list(product(image_settings, long_settings))[1:]:
            task = copy.copy(self)
            task.images, task.adds_long_prompts = images, adds_long_prompts
            if images != self.images:
                task.notices = (*self.notices, image_prompts.RECORDED_WITHOUT)
            yield task

    def identity(self) -> Mapping[str, Any]:
        """Return what the reference depends on: prompts, sampling settings and any other files."""
        adapters = {"adapters": self.contents} if self.contents else {}
        return {**oracle_paths.identity_of(self.requests), **adapters, **self.processor_identity}

    def first_requests(self, oracle: Oracle) -> Sequence[Request]:
        """Return the prompts' requests as `record` first sends them to the oracle."""
        return oracle_paths.with_top_k(
            oracle_paths.with_supported_ignore_eos(oracle.info, self.requests)
        )

    def record(self, oracle: Oracle) -> Recording:
        """Record the oracle's greedy path for each prompt, with its noise floors."""
        requests = self.first_requests(oracle)
        recording = oracle_paths.record(oracle, requests)
        paths = oracle_paths.paths_of(recording.rows, requests)
        rows = []
        for row, path in zip(recording.rows, paths, strict=True):
            # By its text the store knows that a row's ids spell an API token, and seals it.
            text = oracle.decode(path.tokens)
            rows.append({**row, "text": text} if contains_token(text) else row)
        return replace(recording, rows=rows)

    def stages(self, info: EngineInfo, inputs: JudgeInputs) -> list[Stage]:
        """Return one stage, or one each for the short text, the long prompts and the images."""
        short_batches = self._text_batches(self.long_indices.start or len(self.requests))
        if not (self.long_indices or self.image_requests):
            return [Stage("", short_batches)]
        stages = [Stage("text", short_batches)]
        if self.long_indices and not self._reason_for_short_only(info, inputs.baseline):
            batches = [self.long_indices]
            stages.append(
                Stage(sparse.STAGE, batches, diagnosis=sparse.DIAGNOSIS, tests_decoder=False)
            )
        if self.image_requests and not self._reason_for_text_only(
            info, inputs.reference, inputs.baseline
        ):
            stages.append(self._image_stage())
        return stages

    def _image_stage(self) -> Stage:
        """Return the stage of the bundled images.

        A request that repeats an earlier one's text with other images is sent after that one has
        finished, when a cache that is keyed by text alone would answer it.
        """
        prompts = [request.prompt for request in self.requests]
        indices = range(len(prompts) - len(self.image_requests), len(prompts))
        repeats = [index for index in indices if prompts[index] in prompts[:index]]
        batches = [[index for index in indices if index not in repeats], repeats]
        return Stage(_IMAGES, batches, diagnosis=_IMAGES_DIAGNOSIS, tests_decoder=False)

    def fits(self, info: EngineInfo, index: int) -> bool:
        """Return whether to send a request: not a default one that the engine is known to fail."""
        is_default = self.images is None and self.requests[index] in self.image_requests
        return not (is_default and image_prompts.is_known_to_fail(info, self.requests[index]))

    def indices_sent(self, info: EngineInfo, reference: Reference) -> list[int]:
        """Return the indices of the requests that this engine gets."""
        count = len(self.requests)
        if self._reason_for_text_only(info, reference):
            count -= len(self.image_requests)
        return [index for index in range(count) if self.fits(info, index)]

    def _text_batches(self, count: int) -> list[range]:
        """Return the batches in which to send the first `count` requests, which are text.

        A request that runs alone has no padding and takes other kernels, so a bug may show only
        there. A server forms its own batches.
        """
        is_server = self.deployment and Capabilities.of(self.deployment.spec).is_server
        if self.sends_one_alone and not is_server:
            return [range(count - 1), range(count - 1, count)]
        return [range(count)]

    def _reason_for_short_only(self, info: EngineInfo, baseline: Reference | None) -> str | None:
        """Return why a model with sparse attention gets no long prompts, or None if it does."""
        if not self.long_indices:
            return sparse.NOT_RECORDED if self.adds_long_prompts is False else None
        request = self.requests[self.long_indices.start]
        needed = (request.max_prompt_tokens or 0) + request.sampling.max_new_tokens
        ceiling = length_boundaries.ceiling(self.deployment) if self.deployment else None
        if not has_room(info, needed) or (ceiling and ceiling.tokens < needed):
            return f"{sparse.UNTESTED}, as that needs a context of {needed} tokens"
        if baseline and all(row.get("stage") != sparse.STAGE for row in baseline.rows):
            return f"{sparse.UNTESTED}, as the baseline has no long prompts; accept a new one"
        return None

    def _reason_for_text_only(
        self, info: EngineInfo, reference: Reference, baseline: Reference | None = None
    ) -> str | None:
        """Return why the bundled requests with images are not sent, or None if none is left out."""
        if not self.image_requests:
            return None
        rows = reference.rows[-len(self.image_requests) :]
        lengths = [len(row["prompt"]) + len(row["ids"]) for row in rows]
        if reason := image_prompts.reason_to_leave_out(info, lengths):
            return reason
        if baseline and all(row.get("stage") != _IMAGES for row in baseline.rows):
            return "no image was judged, as the baseline has none; accept a new one to add them"
        return None

    def coverage(
        self, info: EngineInfo, comparisons: Mapping[str, StageComparison], inputs: JudgeInputs, /
    ) -> Coverage:
        """Return which bundled prompts were left out. That is a miss if the user asked for them."""
        notes = list(filter(None, [self._reason_for_short_only(info, inputs.baseline)]))
        reason = self._reason_for_text_only(info, inputs.reference, inputs.baseline)
        if reason:
            return Coverage(notes, missed=reason) if self.images else Coverage([*notes, reason])
        if not all(self.fits(info, index) for index in range(len(self.requests))):
            notes.append(image_prompts.why_known_to_fail(info))
        return Coverage(notes)

    def labels(self, stage: Stage, index: int) -> tuple[str, str]:
        """Return a request's name, made of its index and its prompt or origin, and no group."""
        return name_of(index, self.requests[index]), ""

    def block_plan(self) -> BlockPlan:
        """Return a plan that adds decodes across a larger KV cache block, if too few cross one.

        They are always added for a recurrent chunk, which short prompts do not reach.
        """
        chunk = self.deployment.shape.recurrent_chunk if self.deployment else None
        return BlockPlan(
            block_size=EngineInfo.tokens_per_block,
            workload_for=_BlockCrossings,
            advice_for=lambda size: f"Set max_new_tokens to more than {size}, and record again",
            coverage_rule="few-crossings",
            always_refit=False,
            recurrent_chunk=chunk or 0,
        )


class _BlockCrossings(Workload):
    """Eight short decodes, each of which begins a few tokens before the first cache block ends."""

    needs_crossings = True

    def __init__(self, block_size: int) -> None:
        self.items = [
            Item(f"crossing {number}", length=block_size - 2 - number % 6, steps=16)
            for number in range(8)
        ]


def from_config(
    base: Path,
    *,
    prompts: str | None = None,
    max_new_tokens: int = STEPS,
    samples: Samples = None,
    images: bool | None = None,
) -> Drift:
    """Return the `drift` suite's task, on the file `prompts` or else on the bundled prompts.

    The file is relative to the folder `base`, and `samples` says how many of its prompts to use.
    `images` says whether the bundled prompts include those with images.
    """
    image_prompts.check_setting(images, prompts)
    path = prompts_path(base, prompts, samples, "short.jsonl")
    if prompts is None:
        return Drift.short(max_new_tokens=max_new_tokens, images=images)
    return Drift.from_file(path, samples, max_new_tokens=max_new_tokens)
