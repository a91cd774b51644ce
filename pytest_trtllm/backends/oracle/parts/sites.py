"""Hooks that give a size to each attention head, matrix and expert of a model."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from ....core.parts import EXPERT, FP8_INPUTS, HEAD, INT8_INPUTS, MATRIX, Part
from ....core.quantization import Scheme
from ...quantized import numbers
from ...transformers import anatomy

_INPUT_SCHEMES = {
    FP8_INPUTS: Scheme("float", 8, block=(1, 0)),
    INT8_INPUTS: Scheme("int", 8, block=(1, 0)),
}


class Site(Protocol):
    """A place in the model at which one or more parts can be changed."""

    @property
    def parts(self) -> Sequence[Part]:
        """The parts that this site changes, in the order of the columns of its sizes."""

    def apply(self, sizes: Any) -> AbstractContextManager[Any]:
        """Change each part by its size, differentiably, until the returned context ends.

        `sizes` is on the model's device. It has a column for each part, and a row for the whole
        batch or for each of the batch's rows.
        """


def times_sizes(values: Any, sizes: Any) -> Any:
    """Return `values` with its last axis cut into a slice for each column of `sizes`, and scaled.

    The values' leading axes start with the batch's rows, which may be folded with the positions.
    """
    rows, columns = sizes.shape
    slices = values.reshape(rows, -1, columns, values.shape[-1] // columns)
    return (slices * sizes[:, None, :, None]).reshape(values.shape)


@dataclass(frozen=True, eq=False)
class OutputGain:
    """A gain on what `module` returns, apart from any bias, which a wrong scale leaves alone."""

    parts: Sequence[Part]
    module: Any

    def apply(self, sizes: Any) -> Any:
        """Multiply the module's output by 1 plus the size, until the returned context ends."""

        def scale(_: Any, __: Any, output: Any) -> Any:
            """Return the output times the gain, or None to leave alone what is no tensor."""
            if not torch.is_tensor(output):
                return None
            bias = getattr(self.module, "bias", None)
            if not torch.is_tensor(bias):
                return times_sizes(output, 1 + sizes)
            return output + times_sizes(output - bias, sizes)

        return self.module.register_forward_hook(scale)


@dataclass(frozen=True, eq=False)
class HeadGains:
    """A gain on each head's share of the input of `module`, an attention's output projection."""

    parts: Sequence[Part]
    module: Any

    def apply(self, sizes: Any) -> Any:
        """Multiply each head's output by 1 plus its size, until the returned context ends."""
        return self.module.register_forward_pre_hook(
            lambda _, args: times_sizes(args[0], 1 + sizes)
        )


@dataclass(frozen=True, eq=False)
class StackedExpertGains:
    """A gain on each expert of a `module` that takes the tokens with their routing."""

    parts: Sequence[Part]
    module: Any

    def apply(self, sizes: Any) -> Any:
        """Multiply each expert's routing weight by 1 plus its size, until the context ends."""

        def scale(_: Any, args: Any) -> Any:
            """Return the arguments with scaled routing weights, or None if they are not there."""
            if len(args) != 3 or args[1].is_floating_point() or args[1].shape != args[2].shape:
                return None
            hidden, chosen, weights = args
            gains = (1 + sizes).gather(1, chosen.reshape(len(sizes), -1))
            return hidden, chosen, weights * gains.reshape(weights.shape)

        return self.module.register_forward_pre_hook(scale)


class SeparateExpertGain(OutputGain):
    """A gain on an expert that is a module of its own, as in transformers 4."""

    def apply(self, sizes: Any) -> Any:
        """Multiply the expert's output by 1 plus the first row's size, until the context ends.

        Such an expert cannot tell which row a token is from. So the first row gets the whole
        batch's gradient, which leaves the sum over the rows as it should be.
        """
        return super().apply(sizes[:1])


@dataclass(frozen=True, eq=False)
class SortedExpertGains:
    """A gain on each expert of a `module` that takes tokens sorted by expert, with their counts.

    Granite's down projections are like that in many releases of transformers.
    """

    parts: Sequence[Part]
    module: Any

    def apply(self, sizes: Any) -> Any:
        """Multiply each expert's outputs by 1 plus the first row's size, until the context ends.

        As for a separate expert, the first row gets the whole batch's gradient.
        """

        def scale(_: Any, args: Any, output: Any) -> Any:
            """Return the output with each token's values times the gain of its expert."""
            counts = torch.as_tensor(args[1], device=output.device)
            return output * (1 + sizes[0]).repeat_interleave(counts)[:, None]

        return self.module.register_forward_hook(scale)


@dataclass(frozen=True, eq=False)
class InputRounding:
    """The rounding to `scheme` of the inputs of `modules`. A size of 1 is the whole rounding."""

    parts: Sequence[Part]
    modules: Sequence[Any]
    scheme: Scheme

    def apply(self, sizes: Any) -> Any:
        """Add the rounding error times the size to each input, until the returned context ends."""

        def add_error(_: Any, args: Any) -> Any:
            """Return the module's input with its share of the rounding error."""
            values = args[0].detach()
            return args[0] + times_sizes(numbers.rounded(values, self.scheme) - values, sizes)

        hooks = ExitStack()
        for module in self.modules:
            hooks.enter_context(module.register_forward_pre_hook(add_error))
        return hooks


class Layer(NamedTuple):
    """A layer of the model, with its `place` and `number` as a Part gives them."""

    module: Any
    place: str
    number: int | None

    def part(self, kind: str, name: str) -> Part:
        """Return the part of this kind and name in this layer."""
        return Part(kind, name, self.place, self.number)

    def experts(self, count: int) -> list[Part]:
        """Return the parts that are this layer's `count` experts."""
        return [self.part(EXPERT, f"expert {index}") for index in range(count)]

    def matrices(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and module of each of the layer's linear layers outside its experts."""
        for name, module in self.module.named_modules():
            if isinstance(module, anatomy.LINEARS) and "experts" not in name.split("."):
                yield name, module


def text_layers(model: Any) -> list[Layer]:
    """Return the layers of the model's text encoder, if it has one, and then its decoder's."""
    decoder = anatomy.decoder_layers(model)
    places = [(layer, f"layer {index}") for index, layer in enumerate(decoder)]
    if model.config.is_encoder_decoder:
        encoder = [layer for layer in anatomy.layers(model) if layer not in decoder]
        places[:0] = [(layer, f"encoder layer {index}") for index, layer in enumerate(encoder)]
    return [Layer(module, place, number) for number, (module, place) in enumerate(places)]


def gain_sites(model: Any) -> Iterator[Site]:
    """Yield the sites of the gains on each layer's attention heads, matrices and experts."""
    yield from _vision_sites(model)
    for layer in text_layers(model):
        yield from _dense_sites(layer, model.config.get_text_config().num_attention_heads)
        for name, module in layer.module.named_modules():
            if name.rpartition(".")[2] == "experts":
                yield from _expert_sites(layer, name, module)
            elif name.endswith("moe.output_linear") and hasattr(module, "num_experts"):
                yield SortedExpertGains(layer.experts(module.num_experts), module)


def _dense_sites(layer: Layer, heads: int | None) -> Iterator[Site]:
    """Yield the sites of the gains on a layer's `heads`, if their number is known, and matrices."""
    projections = anatomy.attention_outputs(layer.module)
    if heads and projections and anatomy.matrix(projections[0]).shape[1] % heads == 0:
        parts = [layer.part(HEAD, f"head {head}") for head in range(heads)]
        yield HeadGains(parts, projections[0])
    for name, module in layer.matrices():
        yield OutputGain([layer.part(MATRIX, name)], module)


def _vision_sites(model: Any) -> Iterator[Site]:
    """Yield the sites of the gains in a vision tower and its connector, if the model has them.

    Their parts have no layer's number, as those count the layers that text passes through.
    """
    heads = getattr(getattr(model.config, "vision_config", None), "num_attention_heads", None)
    layers = anatomy.vision_layers(model)
    for index, module in enumerate(layers):
        yield from _dense_sites(Layer(module, f"vision layer {index}", None), heads)
    if layers and (module := anatomy.connector(model)):
        connector = Layer(module, "connector", None)
        yield from _dense_sites(connector, None)
        if not anatomy.linears(module):
            yield OutputGain([connector.part(MATRIX, "output")], module)


def _expert_sites(layer: Layer, name: str, experts: Any) -> Iterator[Site]:
    """Yield the sites of a gain on each of a layer's experts, and of one on all of them."""
    if isinstance(experts, torch.nn.ModuleList):
        for part, expert in zip(layer.experts(len(experts)), experts, strict=True):
            yield SeparateExpertGain([part], expert)
        return
    yield OutputGain([layer.part(MATRIX, name)], experts)
    count = getattr(experts, "num_experts", None)
    takes_routing = len(inspect.signature(experts.forward).parameters) >= 3
    if isinstance(count, int) and takes_routing:
        yield StackedExpertGains(layer.experts(count), experts)


def rounding_sites(model: Any) -> Iterator[Site]:
    """Yield a site for each 8-bit format and each matrix's name, which covers every layer."""
    by_name = defaultdict[str, list[Any]](list)
    for layer in text_layers(model):
        for name, module in layer.matrices():
            by_name[name].append(module)
    for kind, scheme in _INPUT_SCHEMES.items():
        for name, modules in by_name.items():
            yield InputRounding([Part(kind, name)], modules, scheme)
