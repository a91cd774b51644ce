"""The tokenizer and the tensors that a test reads, which must be those of transformers and torch.

Nothing else in pytest's own process imports these libraries, and this module does so only for a
test that needs them.
"""

from __future__ import annotations

from typing import Any

from ..backends.tokenizer import Tokenizer
from ..core.deployment import Deployment
from ..core.generation import Logits


class ModelTokenizer:
    """What `llm.tokenizer` gives: the model's transformers tokenizer, which is also `tokenizer`."""

    def __init__(self, deployment: Deployment) -> None:
        self.tokenizer = Tokenizer(deployment.tokenizer_dir, deployment.spec.trust_remote_code).raw

    def __getattr__(self, name: str) -> Any:
        """Return the transformers tokenizer's attribute of this name."""
        return getattr(self.tokenizer, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Encode text by calling the transformers tokenizer."""
        return self.tokenizer(*arguments, **keywords)


def as_tensor(logits: Logits) -> Any:
    """Return the logits as a float32 torch tensor of [positions, vocabulary]."""
    import torch

    values = torch.frombuffer(bytearray(logits.data), dtype=torch.float32)
    return values.reshape(logits.rows, logits.width)
