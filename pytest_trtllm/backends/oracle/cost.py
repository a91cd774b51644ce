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
from ...core.quantization import Stretch, TensorFault
from ..quantized import numbers, simulation
from ..quantized.checkpoint import Checkpoint
from ..quantized.simulation import Quantizer
from . import model as oracle_model

# Other calibration data finds a largest value that is off by less than this factor, or is rare.
_APART = 4
# Of the error that a scale calibrated on the text itself gives.
_WORSE = 3
# Neighbouring tokens are correlated, so a stretch of this many is the unit of evidence.
_STRETCH = 32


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


def _load(deployment: Deployment, device: str, memory: float | None) -> Any:
    """Load one model, once the memory of the one before has been given back."""
    gc.collect()
    return oracle_model.load(deployment, device, memory).model


def _scores(model: Any, texts: Sequence[Any], originals: Sequence[Any]) -> dict[str, Any]:
    """Return each figure's value at every token of the texts, against the original's logprobs."""
    scores = defaultdict[str, list[Any]](list)
    for ids, old, new in zip(texts, originals, _passes(model, texts), strict=True):
        old, following = old.to(new).log_softmax(-1), ids[1:, None].to(new.device)
        scores["kl"].append((old.exp() * (old - new)).sum(1))
        scores["same"].append(old.gather(1, new.argmax(1, keepdim=True))[:, 0] == old.amax(1))
        scores["before"].append(-old.gather(1, following)[:, 0])
        scores["after"].append(-new.gather(1, following)[:, 0])
    return {name: torch.cat(parts).cpu() for name, parts in scores.items()}


def _own_rounding_scores(
    deployment: Deployment, model: Any, texts: Sequence[Any], originals: Sequence[Any]
) -> dict[str, Any]:
    """Return the scores of our own rounding, first of the weights alone and then of everything."""
    weights_only = everything = _scores(model, texts, originals)
    if deployment.is_rounded:
        with simulation.simulate(model, deployment):
            everything = _scores(model, texts, originals)
    return {
        "rounding_kl": everything["kl"],
        "rounding_after": everything["after"],
        "weight_rounding_kl": weights_only["kl"],
    }


@torch.no_grad()
def measure(
    deployment: Deployment, device: str, memory: float | None, texts: Sequence[Any]
) -> tuple[list[TensorFault], list[Stretch]]:
    """Return the faults of the export's static scales, and its figures on each stretch of text.

    The original, the export and our own rounding of the original are loaded one after the other.
    """
    if deployment.shape.encoder_decoder:
        raise Unsupported("the export suite needs a decoder-only model; leave it out")
    model = _load(deployment.unquantised(), device, memory)
    originals = [logprobs.half().cpu() for logprobs in _passes(model, texts)]
    del model
    model = _load(deployment, device, memory)
    faults = _calibration(model, deployment, texts)
    with simulation.simulate(model, deployment):
        scores = _scores(model, texts, originals)
    del model
    if deployment.is_export:
        rounding = deployment.with_own_rounding()
        scores |= _own_rounding_scores(rounding, _load(rounding, device, memory), texts, originals)
    count = len(scores["kl"])
    stretches = [
        Stretch(len(tokens), **{name: float(x[tokens].sum()) for name, x in scores.items()})
        for tokens in torch.arange(count).tensor_split(max(1, round(count / _STRETCH)))
    ]
    return faults, stretches
