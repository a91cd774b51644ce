"""The part of the oracle's start that is the same for every model, and so can be done ahead."""

from __future__ import annotations

import torch


def warm_up() -> None:
    """Import transformers' models and start CUDA, which is most of a small model's first load."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel  # noqa: F401

    if torch.cuda.is_available():
        matrix = torch.ones(8, 8, device="cuda")
        torch.mm(matrix, matrix)
