"""An export's model on a text: how far it is from the original, and what its scales would clip."""

from __future__ import annotations

import gc
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.quantization import TensorFault
from ..quantized import numbers, simulation
from ..quantized.checkpoint import Checkpoint
from ..quantized.simulation import Quantizer
from . import oracle_model

# Other calibration data finds a largest value that is off by less than this factor, or is rare.
_APART = 4
# Of the error that a scale calibrated on the text itself gives.
_WORSE = 3


class _Watch:
    """Lets each value through as it is, and notes what each static scale would have done to it."""

    def __init__(self) -> None:
        self.seen = defaultdict[str, list[Any]](list)

    def __call__(self, quantizer: Quantizer, x: Any) -> Any:
        if quantizer.scale is not None:
            reach = float(quantizer.scale) * numbers.reach(quantizer.scheme)
            times = (x.cpu() * quantizer.pre_quant_scale).abs().amax(-1) / reach
            own = replace(quantizer, scale=None)
            norms = [one.norm(dim=-1).cpu() for one in (x, quantizer(x) - x, own(x) - x)]
            self.seen[quantizer.label].append(torch.stack([times, *norms]).flatten(1))
        return x

    def faults(self) -> Iterator[TensorFault]:
        for name, passes in self.seen.items():
            times, sizes, *errors = torch.cat(passes, 1)
            error, usual = (float((one / sizes.clamp(min=1e-30)).mean()) for one in errors)
            # A few huge values, as at a first token, can carry most of a layer's work.
            lost = errors[0].norm() > sizes.norm() / 2
            if (most := float(times.max())) > _APART and (lost or error > _WORSE * usual):
                yield TensorFault(name, f"clips: values reach {most:.3g} times what it allows")
            elif most < 1 / _APART and error > _WORSE * usual:
                text = f"is too large: it gives an error of {error:.0%}, where {usual:.0%} is usual"
                yield TensorFault(name, text)


def _passes(model: Any, texts: Sequence[Any]) -> Any:
    return (model(ids.to(model.device)[None]).logits[0, :-1].log_softmax(-1) for ids in texts)


def _calibration(model: Any, deployment: Deployment, texts: Sequence[Any]) -> list[TensorFault]:
    export, watch = Checkpoint(deployment.weights_dir, deployment.weights.stored), _Watch()
    caches = {
        (int(layer[-1]), part): Quantizer(name, deployment.cache, export.tensor(name).float().max())
        for (module, part), name in export.cache_scales.items()
        if deployment.cache and (layer := re.findall(r"\d+", module))
    }

    def cached(layer: int, part: str, x: Any) -> Any:
        return watch(caches[layer, part], x) if (layer, part) in caches else x

    if caches or any(r.inputs and r.inputs.static for r in export.quantization.recipes):
        with simulation.round_inputs(model, export, watch), simulation.on_cache(model, cached):
            all(map(torch.is_tensor, _passes(model, texts)))
    return list(watch.faults())


@torch.no_grad()
def measure(deployment: Deployment, device: str, texts: Sequence[Any]) -> Any:
    """The faults of its scales; and by passage, its tokens and the sums of their figures."""
    if deployment.shape.encoder_decoder:
        raise Unsupported("the export suite needs a decoder-only model; leave it out")
    model = oracle_model.load(deployment.unquantised(), "float32", device)
    before = [logprobs.half().cpu() for logprobs in _passes(model, texts)]
    del model
    gc.collect()
    model, rows = oracle_model.load(deployment, "float32", device), []
    faults = _calibration(model, deployment, texts)
    simulation.simulate(model, deployment)
    for ids, old, new in zip(texts, before, _passes(model, texts), strict=True):
        old, following = old.to(new).log_softmax(-1), ids[1:, None].to(new.device)
        sums = {
            "kl": (old.exp() * (old - new)).sum(),
            "same": (old.gather(1, new.argmax(1, keepdim=True))[:, 0] == old.amax(1)).sum(),
            "before": -old.gather(1, following).sum(),
            "after": -new.gather(1, following).sum(),
        }
        rows.append({"tokens": len(following)} | {name: float(x) for name, x in sums.items()})
    return faults, rows
