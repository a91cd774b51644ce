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


def import_library_for(deployment: Deployment) -> None:
    """Import TensorRT-LLM, and raise Unsupported if this release cannot run the deployment."""
    if deployment.spec.device == "cpu":
        raise Unsupported(
            "TensorRT-LLM needs a GPU; leave device out, or pass --trtllm-backend transformers"
        )
    if deployment.engine and deployment.engine.old_style:
        raise Unsupported(
            f"the engine in {deployment.weights_dir} is from a release before 1.0. An engine runs "
            "only on the release that built it; build it again"
        )
    release.leave_mpi_job()
    release.llm_class(deployment.spec.flow)
    is_pytorch = deployment.spec.flow == "pytorch"
    if deployment.shape.takes_audio and (not is_pytorch or release.before("1.3.0.dev0")):
        raise Unsupported(
            f"the LLM API of {release.name()} cannot run Whisper in the {deployment.spec.flow} "
            "flow; use the pytorch flow of 1.3 or later"
        )


class TensorRTLLMBackend(Backend):
    """TensorRT-LLM in a worker: through its LLM API, or its runner of encoder-decoder engines."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        import_library_for(deployment)
        issues = known_issues(self.spec)
        self._engine: LlmApi | EncoderDecoder
        with release.as_engine_errors("load", issues):
            if deployment.engine and deployment.shape.encoder_decoder:
                self._engine = EncoderDecoder(deployment, self.tokenizer)
            else:
                self._engine = LlmApi(deployment, self.tokenizer)
        self.info = replace(self._engine.info, known_issues=issues)

    @classmethod
    def recipe(cls, deployment: Deployment) -> Mapping[str, Any] | None:
        """Return the cache key of the TensorRT engine to build: its options, versions and GPUs.

        Return None in the PyTorch flow and for a prebuilt engine, which need no build.
        """
        import_library_for(deployment)
        if deployment.spec.flow == "pytorch" or deployment.engine:
            return None
        # The options for loading are validated now, so that none is refused after a long build.
        if deployment.shape.encoder_decoder:
            runner_settings(deployment.spec)
            recipe = encoder_decoder_build.recipe(deployment)
        else:
            recipe = arguments.for_build(deployment)
            run_time_options = arguments.run_time_options(deployment.spec)
            release.as_library_arguments("engine", {**run_time_options, **recipe})
        versions = {
            package: version
            for package, version in release.versions().items()
            if package.startswith("tensorrt")
        }
        versions["tensorrt_llm build"] = release.build_digest()
        architectures = sorted({model.sm for model in release.gpu_models(deployment.gpus)})
        return {**recipe, "versions": versions, "sm": architectures}

    @classmethod
    def build(cls, deployment: Deployment, folder: str) -> None:
        """Build the deployment's TensorRT engine, and save it in the empty `folder`."""
        if deployment.shape.encoder_decoder:
            encoder_decoder_build.build(deployment, folder)
            return
        paths = {
            "model": deployment.weights_dir,
            "tokenizer": deployment.tokenizer_dir,
            "workspace": deployment.scratch_dir or None,
        }
        plain_arguments = arguments.merged(paths, arguments.for_build(deployment))
        llm_arguments = release.as_library_arguments("engine", plain_arguments)
        with (
            release.as_engine_errors("build the engine"),
            release.llm_class("engine")(**llm_arguments) as llm,
        ):
            llm.save(folder)

    def run(self, requests: Sequence[Request]) -> list[GenerationOutput]:
        """Run the requests on TensorRT-LLM, turning any exception of its own into EngineError."""
        with release.as_engine_errors("generate", self.info.known_issues):
            return self._engine.run(requests)

    def close(self) -> None:
        """Shut down the TensorRT-LLM engine and its ranks."""
        self._engine.close()
