"""A server before it is asked. Its engine's options are in its own command, out of our reach."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.capabilities import Capabilities, Feature
from ...core.deployment import Deployment


class Server(Capabilities):
    implementation = "openai.backend:OpenAIBackend"
    is_server = True
    standalone = "server"

    def features(self, deployment: Deployment) -> Iterator[Feature]:
        if 1 not in (self.spec.options.get("concurrency"), self.spec.max_batch_size):
            yield Feature("batching", options={("concurrency",): 1})
