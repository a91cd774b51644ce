"""Running an embedding model or a reranker on padded batches, for the engine and the oracle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from ...core.deployment import Deployment
from ...core.pooling import RERANK, Pooling, Vector
from ..pooling import Encoding
from . import loading


def load_encoder(deployment: Deployment, dtype: str, device: str, **options: Any) -> Any:
    """Load the deployment's weights with a reranker's head, or for embeddings without any head."""
    assert deployment.pooling
    if deployment.pooling.kind == RERANK:
        options["loader"] = transformers.AutoModelForSequenceClassification
    else:
        # Embeddings come from the hidden states, and many checkpoints leave BERT's pooler out.
        options |= {"loader": transformers.AutoModel, "unused": ("pooler.",)}
    folder, trusted = deployment.weights_dir, deployment.spec.trust_remote_code
    return loading.load_model(folder, dtype, trusted, device_map=device, **options)


class Encoder:
    """Turns tokenised inputs into vectors, in one forward pass that is padded on the right."""

    def __init__(self, model: Any, pooling: Pooling) -> None:
        self.model = model
        self.pooling = pooling

    @torch.inference_mode()
    def run(self, encodings: Sequence[Encoding]) -> list[Vector]:
        """Return each input's embedding, or its score as a vector of one value."""
        inputs = self.padded(encodings)
        output = self.model(**inputs)
        if self.pooling.kind == RERANK:
            return [[self.pooling.score(logit)] for logit in output.logits[:, 0].tolist()]
        lengths = [len(encoding["input_ids"]) for encoding in encodings]
        pooled = torch.stack(list(map(self.pooled, output.last_hidden_state, lengths)))
        if self.pooling.normalised:
            pooled = torch.nn.functional.normalize(pooled, dim=-1)
        return pooled.tolist()

    def padded(self, encodings: Sequence[Encoding]) -> dict[str, Any]:
        """Return the model's arguments for a batch: each of the tokenizer's fields as a tensor."""
        pad_id = getattr(self.model.config, "pad_token_id", None) or 0
        return {
            name: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(encoding[name]) for encoding in encodings],
                batch_first=True,
                padding_value=pad_id if name == "input_ids" else 0,
            ).to(self.model.device)
            for name in encodings[0]
        }

    def pooled(self, states: Any, length: int) -> Any:
        """Return one input's vector from its row of hidden states, of which `length` are real."""
        states, mode = states[:length], self.pooling.mode
        if mode == "mean":
            return states.mean(0)
        if mode == "max":
            return states.amax(0)
        return states[0 if mode == "cls" else -1]
