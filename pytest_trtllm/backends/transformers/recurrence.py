"""Decay rates for the recurrent layers of a model with random weights.

Drawn like any other vector, a state-space or linear-attention layer's decay parameters make it
forget within a few tokens. An engine that loses the state between the chunks of a prefill would
then pass. Here each layer gets a range of memories, the longest of which outlasts a chunk of 256.

The values are evenly spaced and not drawn, so that even a layer with two heads has a long memory.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

# The logarithm of the decay for each token, for memories of about 500 tokens and about 8.
_SLOWEST, _FASTEST = -6.25, -2.0
# Gates add an input of about unit variance, which raises their mean by this, as a logarithm.
_GATE_INPUT = 0.5
# Gives time steps of about 0.2. Some implementations clamp those under 0.001 and others do not.
_HEAD_STEP_BIAS, _LOG_HEAD_STEP = -2.0, -1.75
_STEP_BIASES = ("dt_bias", "dt_proj.bias", "dt_proj_bias")
# Griffin multiplies its rate by 8 times a gate of about a half.
_LOG_GRIFFIN_GAIN = 1.375


def set_decay_rates(model: Any) -> None:
    """Overwrite the decay parameters of every recurrent layer, and no other weight."""
    for module in model.modules():
        if hasattr(module, "A_log"):
            _set_selective_decay(module)
        elif hasattr(module, "recurrent_param"):  # RecurrentGemma
            _space_evenly(module.recurrent_param, offset=-_LOG_GRIFFIN_GAIN)
        elif hasattr(module, "time_decay"):  # RWKV
            _space_evenly(module.time_decay)
        elif hasattr(module, "fgate_preact"):  # xLSTM, whose gate gives the share that is kept
            _space_evenly(module.fgate_preact.bias, offset=-_GATE_INPUT, sign=-1)
        elif hasattr(module, "ifgate_preact"):  # the same, fused with its input gate
            _space_evenly(module.ifgate_preact.bias.data.chunk(2)[1], offset=-_GATE_INPUT, sign=-1)
        elif hasattr(module, "decay_factors"):
            _restore_lightning_decay(module)


def _set_selective_decay(mixer: Any) -> None:
    """Set a range of memory lengths in a mixer that decays by exp(A_log) * softplus(x + bias)."""
    parameters = dict(mixer.named_parameters())
    bias = next((parameters[name] for name in _STEP_BIASES if name in parameters), None)
    if bias is None:
        _space_evenly(mixer.A_log)
    elif bias.numel() == mixer.A_log.numel():
        # Mamba-2 and the gated delta rule have one of each for a head.
        bias.data.fill_(_HEAD_STEP_BIAS)
        _space_evenly(mixer.A_log, offset=-_LOG_HEAD_STEP)
    else:
        # Mamba-1 and Kimi's delta attention have a bias for each channel. Only that can slow the
        # variants whose decay is a sigmoid of exp(A_log) * (input + bias).
        mixer.A_log.data.copy_(_varied_values(mixer.A_log))
        _space_evenly(bias, offset=-_GATE_INPUT)


def _varied_values(parameter: Any) -> Any:
    """Return fixed values from 0 to 0.5 in the parameter's shape.

    They differ along every axis, so that an engine that misreads the layout shows drift.
    """
    values = np.arange(parameter.numel()) % 17 / 32
    return torch.from_numpy(values).view(parameter.shape)


def _restore_lightning_decay(attention: Any) -> None:
    """Recompute MiniMax's decay tables, which follow from its config but are saved as weights."""
    slope_rate = attention.get_slope_rate()
    names = "slope_rate", "query_decay", "key_decay", "diagonal_decay"
    for name, table in zip(names, (slope_rate, *attention.decay_factors(slope_rate)), strict=True):
        # Rounding hides the last bits of exp, which differ between CPUs.
        getattr(attention, name).copy_(table.half())


def _space_evenly(parameter: Any, offset: float = 0.0, sign: int = 1) -> None:
    """Fill a parameter with evenly spaced logarithms of decay rates, slowest first.

    `offset` is added to each, and the sum is multiplied by `sign`.
    """
    values = sign * (np.linspace(_SLOWEST, _FASTEST, parameter.numel()) + offset)
    parameter.data.copy_(torch.from_numpy(values).view(parameter.shape))
