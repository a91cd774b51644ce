"""What pytest knows of a server before it is contacted."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.capabilities import Capabilities, Feature
from ...core.deployment import Deployment
from ...core.load_rounding import LoadRounding
from .load_rounding import declared_rounding


class Server(Capabilities):
    """The capabilities of the `openai` backend.

    The engine's options are in the server's own command, so a task cannot change them.
    """

    implementation = "openai.backend:OpenAIBackend"
    pooling_implementation = "openai.pooling:PoolingServer"
    is_server = True
    standalone = "server"

    def rounding(self, deployment: Deployment) -> LoadRounding | None:
        """Return how a recent vLLM rounds the weights under the spec's `quantization`."""
        # vLLM runs a float32 model in half precision, which the server may yet report.
        dtype = "bfloat16" if deployment.dtype == "float32" else deployment.dtype
        return declared_rounding(deployment, dtype)

    def features(self, deployment: Deployment) -> Iterator[Feature]:
        """Yield batching, the only feature that a client can switch off, unless it is off already.

        It is switched off by sending one request at a time.
        """
        if 1 not in (self.spec.options.get("concurrency"), self.spec.max_batch_size):
            yield Feature("batching", options={("concurrency",): 1})
