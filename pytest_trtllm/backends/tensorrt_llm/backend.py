"""The `tensorrt-llm` backend: chooses the flow, and builds engines for the cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.generation import GenerationOutput, Request
from ..base import Backend
from . import arguments, encoder_decoder_build, release
from .encoder_decoder import EncoderDecoder, runner_settings
from .known_issues import known_issues
from .llm_api import LlmApi


def _check(deployment: Deployment) -> None:
    """Raises if this release cannot run the deployment at all."""
    if deployment.spec.device == "cpu":
        raise Unsupported(
            "TensorRT-LLM needs a GPU; leave device out, or pass --trtllm-backend transformers"
        )
    if deployment.engine and deployment.engine.old_style:
        raise Unsupported(
            f"the engine in {deployment.weights_dir} is from a release before 1.0. An engine runs "
            "only on the release that built it; build it again"
        )
    release.leave_job()
    release.llm_class(deployment.spec.flow)


class TensorRTLLMBackend(Backend):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        _check(deployment)
        issues = known_issues(self.spec)
        with release.failures("load", issues):
            self._engine: LlmApi | EncoderDecoder = (
                EncoderDecoder(deployment, self.tokenizer)
                if deployment.engine and deployment.shape.encoder_decoder
                else LlmApi(deployment, self.tokenizer)
            )
        self.info = replace(self._engine.info, known_issues=issues)

    @classmethod
    def recipe(cls, deployment: Deployment) -> Mapping[str, Any] | None:
        _check(deployment)
        if deployment.spec.flow == "pytorch" or deployment.engine:
            return None
        # An option that the release lacks is refused now, rather than after a long build.
        if deployment.shape.encoder_decoder:
            runner_settings(deployment.spec)
            recipe = encoder_decoder_build.recipe(deployment)
        else:
            recipe = arguments.for_build(deployment)
            release.constructed("engine", {**arguments.run_time(deployment.spec), **recipe})
        versions = {k: v for k, v in release.versions().items() if k.startswith("tensorrt")}
        versions["tensorrt_llm build"] = release.build_digest()
        architectures = sorted({sm for _, sm in release.devices(deployment.gpus)})
        return {**recipe, "versions": versions, "sm": architectures}

    @classmethod
    def build(cls, deployment: Deployment, folder: str) -> None:
        if deployment.shape.encoder_decoder:
            encoder_decoder_build.build(deployment, folder)
            return
        paths = {
            "model": deployment.weights_dir,
            "tokenizer": deployment.tokenizer_dir,
            "workspace": deployment.scratch_dir or None,
        }
        settings = release.constructed(
            "engine", arguments.merged(paths, arguments.for_build(deployment))
        )
        with release.failures("build the engine"), release.llm_class("engine")(**settings) as llm:
            llm.save(folder)

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        with release.failures("generate", self.info.known_issues):
            return self._engine.run(requests)

    def close(self) -> None:
        self._engine.close()
