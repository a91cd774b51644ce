"""The accuracy that an export loses on a text, and whether its static scales suit that text."""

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
_MAX_RANGE_RATIO = 4
# A static scale may cause this many times the error of a scale that is taken from the text itself.
_MAX_ERROR_RATIO = 3
# Neighbouring tokens are correlated, so a stretch of this many is the unit of evidence.
_STRETCH_TOKENS = 32


class _ScaleObserver:
    """Records what each static scale would do to the values it is called with, and changes none."""

    def __init__(self) -> None:
        # By the scale's name, one tensor for each call. For every vector it has the peak over the
        # scale's range, the norm, and the norms of the errors with a static and a dynamic scale.
        self._observations = defaultdict[str, list[Any]](list)

    def __call__(self, quantizer: Quantizer, x: Any) -> Any:
        if quantizer.scale is not None:
            largest = float(quantizer.scale) * numbers.unit_scale_range(quantizer.scheme)
            peaks = (x.cpu() * quantizer.pre_quant_scale).abs().amax(-1) / largest
            dynamic = replace(quantizer, scale=None)
            norms = [y.norm(dim=-1).cpu() for y in (x, quantizer(x) - x, dynamic(x) - x)]
            self._observations[quantizer.label].append(torch.stack([peaks, *norms]).flatten(1))
        return x

    def faults(self) -> Iterator[TensorFault]:
        """Yield a fault for each static scale that clips the observed values or is too large."""
        for name, observations in self._observations.items():
            peaks, norms, static_errors, dynamic_errors = torch.cat(observations, 1)
            error = float((static_errors / norms.clamp(min=1e-30)).mean())
            usual = float((dynamic_errors / norms.clamp(min=1e-30)).mean())
            is_inaccurate = error > _MAX_ERROR_RATIO * usual
            # A few huge values, as at a first token, can carry most of a layer's work.
            loses_most = static_errors.norm() > norms.norm() / 2
            peak = float(peaks.max())
            if peak > _MAX_RANGE_RATIO and (loses_most or is_inaccurate):
                yield TensorFault(name, f"clips: values reach {peak:.3g} times what it allows")
            elif peak < 1 / _MAX_RANGE_RATIO and is_inaccurate:
                text = f"is too large: it gives an error of {error:.0%}, where {usual:.0%} is usual"
                yield TensorFault(name, text)


def _logprobs(model: Any, texts: Sequence[Any]) -> Iterator[Any]:
    """Yield each text's next-token logprobs as [tokens - 1, vocabulary], from a pass for each."""
    for ids in texts:
        yield model(ids.to(model.device)[None]).logits[0, :-1].log_softmax(-1)


def _calibration_faults(
    model: Any, deployment: Deployment, texts: Sequence[Any]
) -> list[TensorFault]:
    """Run the texts, and return the export's static input and KV cache scales that misfit them."""
    export = Checkpoint(deployment.weights_dir, deployment.weights.stored)
    observer = _ScaleObserver()
    cache_quantizers = {}
    for (module, key_or_value), name in export.cache_scales.items():
        indices = re.findall(r"\d+", module)
        if deployment.cache and indices:
            scale = export.tensor(name).float().max()
            layer = int(indices[-1])
            cache_quantizers[layer, key_or_value] = Quantizer(name, deployment.cache, scale)

    def observe_cache(layer: int, key_or_value: str, x: Any) -> Any:
        """Show a layer's keys or values to the observer if they have a scale, and return them."""
        quantizer = cache_quantizers.get((layer, key_or_value))
        return observer(quantizer, x) if quantizer else x

    recipes = export.quantization.recipes
    if cache_quantizers or any(recipe.inputs and recipe.inputs.static for recipe in recipes):
        with (
            simulation.round_inputs(model, export, observer),
            simulation.on_cache_update(model, observe_cache),
        ):
            # The passes run only for their hooks.
            for _ in _logprobs(model, texts):
                pass
    return list(observer.faults())


def _load(deployment: Deployment, device: str, memory: float | None) -> Any:
    """Load and return a model, after collecting the garbage that the one before it left."""
    gc.collect()
    return oracle_model.load(deployment, device, memory).model


def _token_metrics(model: Any, texts: Sequence[Any], originals: Sequence[Any]) -> dict[str, Any]:
    """Compare the model with the original's logprobs, `originals`, at every token of the texts.

    Return one vector over all tokens for each of a `Stretch`'s kl, same, before and after.
    """
    metrics = defaultdict[str, list[Any]](list)
    for ids, original, logprobs in zip(texts, originals, _logprobs(model, texts), strict=True):
        original = original.to(logprobs).log_softmax(-1)
        next_ids = ids[1:, None].to(logprobs.device)
        top_ids = logprobs.argmax(1, keepdim=True)
        metrics["kl"].append((original.exp() * (original - logprobs)).sum(1))
        metrics["same"].append(original.gather(1, top_ids)[:, 0] == original.amax(1))
        metrics["before"].append(-original.gather(1, next_ids)[:, 0])
        metrics["after"].append(-logprobs.gather(1, next_ids)[:, 0])
    return {name: torch.cat(by_text).cpu() for name, by_text in metrics.items()}


def _own_rounding_metrics(
    deployment: Deployment, model: Any, texts: Sequence[Any], originals: Sequence[Any]
) -> dict[str, Any]:
    """Return the metrics by token of `model`, which is our own quantisation of the original.

    It runs with quantised weights alone, and then with quantised activations and KV cache too.
    """
    weights_only = everything = _token_metrics(model, texts, originals)
    if deployment.quantises_at_run_time:
        with simulation.simulate(model, deployment):
            everything = _token_metrics(model, texts, originals)
    return {
        "rounding_kl": everything["kl"],
        "rounding_after": everything["after"],
        "weight_rounding_kl": weights_only["kl"],
    }


@torch.no_grad()
def measure(
    deployment: Deployment, device: str, memory: float | None, texts: Sequence[Any]
) -> tuple[list[TensorFault], list[Stretch]]:
    """Return the faults of the export's static scales, and its metrics on each stretch of text.

    `texts` are tensors of token ids. The original, the export and our own round-to-nearest
    quantisation of the original are loaded one after the other.
    """
    if deployment.shape.encoder_decoder:
        raise Unsupported("the export suite needs a decoder-only model; leave it out")
    model = _load(deployment.unquantised(), device, memory)
    originals = [logprobs.half().cpu() for logprobs in _logprobs(model, texts)]
    del model
    model = _load(deployment, device, memory)
    faults = _calibration_faults(model, deployment, texts)
    with simulation.simulate(model, deployment):
        metrics = _token_metrics(model, texts, originals)
    del model
    if deployment.is_export:
        rounding = deployment.with_own_rounding()
        model = _load(rounding, device, memory)
        metrics |= _own_rounding_metrics(rounding, model, texts, originals)
    count = len(metrics["kl"])
    stretches = []
    for positions in torch.arange(count).tensor_split(max(1, round(count / _STRETCH_TOKENS))):
        sums = {name: float(values[positions].sum()) for name, values in metrics.items()}
        stretches.append(Stretch(len(positions), **sums))
    return faults, stretches
