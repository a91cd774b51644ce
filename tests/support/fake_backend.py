"""A backend without a model: it writes the word in its weights file, its url or its options."""

from pathlib import Path

from pytest_trtllm.backends.base import Backend
from pytest_trtllm.core.generation import Beam, GenerationOutput
from pytest_trtllm.core.llm import EngineInfo


class Fake(Backend):
    def __init__(self, deployment):
        super().__init__(deployment)
        stored = Path(deployment.weights_dir, "pytorch_model.bin").read_text()
        self.word = self.spec.options.get("word") or Path(self.spec.url or stored).name
        self.info = EngineInfo(
            backend="fake",
            device="none",
            precision=deployment.declared_precision,
            features=("logprobs", "token_ids"),
            max_logprobs=5,
        )

    def encode(self, prompt):
        return tuple(prompt.encode() if isinstance(prompt, str) else prompt)

    def decode(self, token_ids, special=False):
        return bytes(token_ids).decode()

    def prompt_ids(self, request):
        return self.encode(request.prompt)

    def run(self, requests):
        return list(map(self._output, requests))

    def _output(self, request):
        length = request.sampling.max_new_tokens
        tokens = self.encode(f"{self.word} " * length)[:length]
        steps = [{token + rank: -0.5 - 2 * rank for rank in range(5)} for token in tokens]
        beam = Beam(
            text=self.decode(tokens),
            token_ids=tokens,
            finish_reason="length",
            logprobs=steps if request.output.logprobs else (),
        )
        return GenerationOutput(prompt_token_ids=self.prompt_ids(request), beams=[beam])
