"""A folder's weights, read one at a time, under names that are the same for every exporter.

Exporters add prefixes to names, and rename, stack and unstack experts. A *shared name* has no such
prefix, and in it each expert has an `experts.N.gate_proj`, `up_proj` and `down_proj`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ...core.errors import ConfigError, Unsupported
from ...core.quantization import Quantization, Recipe
from ...core.shards import safetensors_files
from . import layouts, numbers, rotation
from .layouts import Damaged, Weight

# These split a tensor's name into its module and its part, or its module and "k" or "v".
_PART = re.compile(rf"(.+?)(?:\.|(?<=_proj)_)({'|'.join(layouts.PARTS)}|bias)")
_CACHE_SCALE = re.compile(r"(.+?)(?:\.[kv]_proj)?\.([kv])_scale")
_WRAPPERS = re.compile(r"^((model|transformer|language_model)\.)+")
_STACKED = re.compile(r"(.+?)\.(experts\.(?:gate_up|down)_proj|(?:in|out)put_linear)")
# Mixtral calls an expert's projections w1, w2 and w3.
_NUMBERED_PROJECTION = re.compile(r"(?<=\.experts\.)(\d+)\.w([123])(?=\.|$)")
_PROJECTIONS = {"1": "gate_proj", "2": "down_proj", "3": "up_proj"}
HEAD = "lm_head.weight"
_EMBEDDINGS = "embed_tokens.weight"
# By module and then by part, the names of tensors in the files.
_TensorNames = Mapping[str, dict[str, str]]


@contextmanager
def reporting_damage(folder: str) -> Iterator[None]:
    """Turn a safetensors error within the block into a ConfigError that names the folder."""
    try:
        yield
    except SafetensorError as error:
        raise ConfigError(
            f"a weight file in {folder} is damaged or cut off ({error}); fetch it again"
        ) from error


def shared_name(name: str) -> str:
    """Return a tensor's or module's name in the form that is the same for every exporter.

    Prefixes such as "model." are dropped, and an expert's w1, w2 and w3 get their usual names.
    """
    # Releases of transformers differ in whether a CLIP or SigLIP tower has this inner wrapper.
    name = _WRAPPERS.sub("", name).replace("vision_tower.vision_model.", "vision_tower.")
    return _NUMBERED_PROJECTION.sub(lambda match: f"{match[1]}.{_PROJECTIONS[match[2]]}", name)


@dataclass(frozen=True)
class WeightEntry:
    """Where one weight or bias of `module` is in the files.

    `parts` maps each of its parts, such as "weight" and "weight_scale", to a tensor's name. Where
    experts are stacked, it is these `rows` of the expert of index `expert`, with None for all rows.
    `transposed` says that the stack is stored as [inputs, outputs].
    """

    module: str
    parts: dict[str, str]
    expert: int | None = None
    rows: slice | None = None
    transposed: bool = False

    @property
    def tensor(self) -> str:
        """Return the name that this weight would have in the files, had it not been quantised."""
        if "blocks" in self.parts:
            return self.module
        return self.parts.get("weight", f"{self.module}.weight")

    @property
    def label(self) -> str:
        """Return this entry's name in messages: its stored tensor's, with any expert's index."""
        name = _codes_name(self.parts) or self.tensor
        return name if self.expert is None else f"{name}[{self.expert}]"


def _codes_name(parts: Mapping[str, str]) -> str | None:
    """Return the name of the tensor with a module's codes or plain weight, or None."""
    return next((parts[part] for part in layouts.CODES if part in parts), None)


class Checkpoint:
    """The safetensors files of a folder, whose format is `quantization`. Tensors load on demand.

    `entries` has every weight and bias by its shared name. `cache_scales` has the names of the KV
    cache's scales, by attention module and "k" or "v".
    """

    def __init__(self, folder: str, quantization: Quantization) -> None:
        self.folder = folder
        self.quantization = quantization
        if quantization.unknown:
            raise Unsupported(
                f"{folder}: cannot read {quantization.unknown}. Its engine can still be judged "
                "against a baseline; run a version that you trust with --trtllm-accept"
            )
        with reporting_damage(folder):
            files = [safe_open(path, "pt") for path in safetensors_files(Path(folder))]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self._is_quantised: dict[str | None, bool] = {}
        self.cache_scales: dict[tuple[str, str], str] = {}
        weights = defaultdict[str, dict[str, str]](dict)
        biases = {}
        for name in self._files:
            if match := _CACHE_SCALE.fullmatch(name):
                self.cache_scales[match[1], match[2]] = name
                continue
            match = _PART.fullmatch(name)
            module, part = match.groups() if match else (name, "weight")
            if part == "bias":
                biases[module] = {"weight": name}
            else:
                weights[module][part] = name
        self.entries = {
            shared_name(f"{name}.{kind}"): entry
            for kind, modules in (("weight", weights), ("bias", biases))
            for module, parts in modules.items()
            for name, entry in self._unstacked(WeightEntry(module, parts), weights, biases)
        }

    def _shape(self, parts: Mapping[str, str] | None) -> list[int]:
        """Return the stored shape of a module's codes or plain weight, or [] if it has none."""
        name = _codes_name(parts or {})
        return self._files[name].get_slice(name).get_shape() if name else []

    def _unstacked(
        self, entry: WeightEntry, weights: _TensorNames, biases: _TensorNames
    ) -> Iterator[tuple[str, WeightEntry]]:
        """Yield a module name and an entry for each projection of each expert in a stacked entry.

        Any other entry is yielded as it is. `weights` and `biases` list all of the files' tensors.
        """
        match = _STACKED.fullmatch(entry.module)
        if not match or len(self._shape(weights.get(entry.module))) < 3:
            yield entry.module, entry
            return
        block, stack_name = match.groups()
        shape = self._shape(entry.parts)
        gate_up = f"{block}.experts.gate_up_proj"
        gate_up_shape = self._shape(weights.get(gate_up)) or [0, 0, 0]
        down_shape = self._shape(weights.get(f"{block}.experts.down_proj")) or [0, 0, 0]
        # Some families multiply from the other side, and store [inputs, outputs].
        transposed = len(shape) == 3 and gate_up_shape[1:3] != [2 * down_shape[2], down_shape[1]]
        projections: dict[str, slice | None]
        if stack_name not in ("experts.gate_up_proj", "input_linear"):
            projections = {"down": None}
        elif gate_up in biases:
            # gpt-oss, the family whose experts have biases, interleaves the two.
            projections = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        else:
            half = shape[2 if transposed else 1] // 2
            projections = {"gate": slice(half), "up": slice(half, None)}
        for expert in range(shape[0]):
            for projection, rows in projections.items():
                name = f"{block}.experts.{expert}.{projection}_proj"
                yield name, WeightEntry(entry.module, entry.parts, expert, rows, transposed)

    @cached_property
    def _modules(self) -> set[str]:
        """Return the names, as in the files, of all the modules that have a weight or a bias."""
        return {entry.module for entry in self.entries.values()}

    @cached_property
    def _recipes(self) -> dict[str, Recipe]:
        """Return the quantisation recipe that the config gives each module that has one."""
        return self.quantization.recipes_of(self._modules)

    @cached_property
    def excluded(self) -> set[str]:
        """Return the names of the modules that the config excludes from quantisation."""
        return self.quantization.excluded.among(self._modules)

    def counterpart(self, name: str) -> WeightEntry | None:
        """Return this checkpoint's entry for a shared name from another, or None if it has none.

        For a head that is not stored, because it is tied, that is the embeddings.
        """
        if name == HEAD and name not in self.entries:
            return self.entries.get(_EMBEDDINGS)
        return self.entries.get(name)

    def dimensions(self, name: str) -> int:
        """Return the number of axes of the stored tensor with this shared name, or 0 if absent."""
        return len(self._shape(self.entries[name].parts)) if name in self.entries else 0

    def tensor(self, name: str) -> Any:
        """Load and return a tensor by its name in the files."""
        return self._files[name].get_tensor(name)

    def parts(self, entry: WeightEntry) -> dict[str, Any]:
        """Load and return an entry's tensors by part, such as "weight" and "weight_scale".

        Of stacked experts they are the one expert's, with outputs on the first axis.
        """
        tensors = {part: self.tensor(name) for part, name in entry.parts.items()}
        if entry.expert is not None:
            experts = self._shape(entry.parts)[0]
            tensors = {
                part: tensor[entry.expert] if tensor.shape[:1] == (experts,) else tensor
                for part, tensor in tensors.items()
            }
        if entry.transposed:
            return {part: tensor.t().contiguous() for part, tensor in tensors.items()}
        return tensors

    def is_quantised(self, entry: WeightEntry) -> bool:
        """Return whether the entry is stored as quantised codes, whatever the config says."""
        name = entry.parts.get("weight")
        if name not in self._is_quantised:
            plain = {"weight": self.tensor(name)} if name else {}
            self._is_quantised[name] = layouts.is_quantised(plain)
        return self._is_quantised[name]

    def recipe(self, entry: WeightEntry) -> Recipe | None:
        """Return the config's recipe for an entry that is stored quantised, or else None."""
        return self._recipes.get(entry.module) if self.is_quantised(entry) else None

    def weight(self, entry: WeightEntry) -> Weight:
        """Load an entry's weight with its scales. Raise Damaged if they do not fit the format."""
        try:
            parts = self.parts(entry)
            weight = layouts.weight_of(parts, self.recipe(entry), self.quantization.layout)
        except (RuntimeError, ValueError, IndexError) as error:
            raise Damaged(f"has tensors whose shapes do not fit each other ({error})") from error
        return weight[entry.rows] if entry.rows else weight

    def state(self, original: Checkpoint, dtype: Any) -> Iterator[tuple[str, Any]]:
        """Yield a state dict's items, dequantised to `dtype`, and named and stacked as `original`.

        With `own_rounding`, the values are instead the original's, rounded to this one's formats.
        """
        # By each of the original's tensors, the shared names of its entries. Stacks have several.
        members = defaultdict[str, dict[str, WeightEntry]](dict)
        for name, entry in self.entries.items():
            original_entry = original.entries.get(name, entry)
            members[original_entry.tensor][name] = original_entry
        for tensor_name, entries in members.items():
            if self.quantization.own_rounding:
                values = [self._own_rounding(name, original, dtype) for name in entries]
            else:
                values = [self._dequantised(self.entries[name], dtype) for name in entries]
            yield tensor_name, _restacked(list(entries.values()), values)

    def _own_rounding(self, name: str, original: Checkpoint, dtype: Any) -> Any:
        """Return the original's weight, rounded to the format in which this checkpoint has it.

        A weight that the original lacks is this checkpoint's own.
        """
        entry, source = self.entries[name], original.counterpart(name)
        if source is None:
            return self._dequantised(entry, dtype)
        values = original._dequantised(source, dtype)
        recipe = self.recipe(entry)
        if recipe and self.quantization.rotated:
            return rotation.rounded(original, self, name, values.float(), recipe.weights).to(dtype)
        if recipe:
            return numbers.rounded(values.float(), recipe.weights).to(dtype)
        # An exporter may also have cast what it did not quantise, as from float16 to bfloat16.
        return values.to(self._dequantised(entry, dtype).dtype)

    def _dequantised(self, entry: WeightEntry, dtype: Any) -> Any:
        """Return a quantised entry's values in `dtype`, or any other entry's as they are stored.

        Raise ConfigError if it is damaged.
        """
        try:
            weight = self.weight(entry)
        except Damaged as error:
            raise ConfigError(f"{self.folder}: {entry.label} {error}; export it again") from None
        # Unquantised tensors keep their dtype, as transformers may keep a router's bias wider.
        return weight.values().to(dtype) if weight.scheme else weight.codes


def _restacked(entries: Sequence[WeightEntry], values: Sequence[Any]) -> Any:
    """Return the one tensor that has each of `values` where its entry says, as stacked experts do.

    An entry that is not an expert's gives its value as it is. Missing experts are NaN.
    """
    first = entries[0]
    if first.expert is None:
        return values[0]
    experts = 1 + max(entry.expert or 0 for entry in entries)
    # Entries with `rows` are the gate and up halves of a fused matrix.
    rows = 2 * len(values[0]) if first.rows else len(values[0])
    stack = values[0].new_full((experts, rows, *values[0].shape[1:]), torch.nan)
    for entry, value in zip(entries, values, strict=True):
        stack[entry.expert, entry.rows or slice(None)] = value
    is_transposed = first.transposed or "blocks" in first.parts
    return stack.mT.contiguous() if is_transposed else stack
