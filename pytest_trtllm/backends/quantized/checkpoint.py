"""A folder's weights, read one at a time, under names that every exporter's files share.

Exporters rename, stack and unstack experts. Here each is `experts.N.gate_proj`, `up_proj` and
`down_proj`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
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

_PART = re.compile(rf"(.+?)(?:\.|(?<=_proj)_)({'|'.join(layouts.PARTS)}|bias)")
_CACHE_SCALE = re.compile(r"(.+?)(?:\.[kv]_proj)?\.([kv])_scale")
_WRAPPERS = re.compile(r"^((model|transformer|language_model)\.)+")
_STACKED = re.compile(r"(.+?)\.(experts\.(?:gate_up|down)_proj|(?:in|out)put_linear)")
_EXPERT = re.compile(r"(?<=\.experts\.)(\d+)\.w([123])(?=\.|$)")
_PROJECTIONS = {"1": "gate_proj", "2": "down_proj", "3": "up_proj"}
HEAD, _EMBEDDINGS = "lm_head.weight", "embed_tokens.weight"


@contextmanager
def readable(folder: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ConfigError(
            f"a weight file in {folder} is damaged or cut off ({error}); fetch it again"
        ) from error


def shared_name(name: str) -> str:
    # Releases of transformers differ in whether a CLIP or SigLIP tower has this inner wrapper.
    name = _WRAPPERS.sub("", name).replace("vision_tower.vision_model.", "vision_tower.")
    return _EXPERT.sub(lambda m: f"{m[1]}.{_PROJECTIONS[m[2]]}", name)


@dataclass(frozen=True)
class Entry:
    """A weight or bias of `module`, or these `rows` of one expert's where they are stacked."""

    module: str
    parts: dict[str, str]
    expert: int | None = None
    rows: slice | None = None
    transposed: bool = False

    @property
    def tensor(self) -> str:
        """The name of the weight in the files, had it not been quantised."""
        if "blocks" in self.parts:
            return self.module
        return self.parts.get("weight", f"{self.module}.weight")

    @property
    def label(self) -> str:
        stored = next((self.parts[n] for n in layouts.CODES if n in self.parts), self.tensor)
        return stored if self.expert is None else f"{stored}[{self.expert}]"


class Checkpoint:
    """`cache_scales` has the names of the KV cache's scales, by attention module and "k" or "v"."""

    def __init__(self, folder: str, quantization: Quantization) -> None:
        self.folder, self.quantization = folder, quantization
        if unknown := quantization.unknown:
            raise Unsupported(
                f"{folder}: cannot read {unknown}. Its engine can still be judged against a "
                "baseline; run a version that you trust with --trtllm-accept"
            )
        with readable(folder):
            files = [safe_open(path, "pt") for path in safetensors_files(Path(folder))]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self.cache_scales: dict[tuple[str, str], str] = {}
        weights, biases = defaultdict[str, dict[str, str]](dict), {}
        for name in self._files:
            if found := _CACHE_SCALE.fullmatch(name):
                self.cache_scales[found[1], found[2]] = name
                continue
            module, part = found.groups() if (found := _PART.fullmatch(name)) else (name, "weight")
            if part == "bias":
                biases[module] = {"weight": name}
            else:
                weights[module][part] = name
        self.entries = {
            shared_name(f"{name}.{kind}"): entry
            for kind, modules in (("weight", weights), ("bias", biases))
            for module, parts in modules.items()
            for name, entry in self._unstacked(Entry(module, parts), weights, biases)
        }

    def _shape(self, parts: dict[str, str] | None) -> list[int]:
        stored = next((parts[n] for n in layouts.CODES if parts and n in parts), None)
        return self._files[stored].get_slice(stored).get_shape() if stored else []

    def _unstacked(self, whole: Entry, weights: Any, biases: Any) -> Iterator[tuple[str, Entry]]:
        found, shape = _STACKED.fullmatch(whole.module), self._shape(whole.parts)
        if not found or len(self._shape(weights.get(whole.module))) < 3:
            yield whole.module, whole
            return
        gate_up, down = (f"{found[1]}.experts.{name}_proj" for name in ("gate_up", "down"))
        first, second = (self._shape(weights.get(name)) or [0] * 3 for name in (gate_up, down))
        # Some families multiply from the other side, and store [inputs, outputs].
        transposed = len(shape) == 3 and (first[1], first[2]) != (2 * second[2], second[1])
        halves: dict[str, Any] = {"down": None}
        if found[2] in ("experts.gate_up_proj", "input_linear"):
            half = shape[2 if transposed else 1] // 2
            halves = {"gate": slice(half), "up": slice(half, None)}
            # gpt-oss, the family whose experts have biases, takes them in turns.
            if gate_up in biases:
                halves = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        for expert in range(shape[0]):
            for name, rows in halves.items():
                entry = Entry(whole.module, whole.parts, expert, rows, transposed)
                yield f"{found[1]}.experts.{expert}.{name}_proj", entry

    @cached_property
    def _modules(self) -> set[str]:
        return {entry.module for entry in self.entries.values()}

    @cached_property
    def _recipes(self) -> dict[str, Recipe]:
        return self.quantization.recipes_of(self._modules)

    @cached_property
    def excluded(self) -> set[str]:
        """The modules that the config excludes from quantisation."""
        return self.quantization.excluded.among(self._modules)

    def counterpart(self, name: str) -> Entry | None:
        """Return the entry for another checkpoint's weight. For a tied head, the embeddings."""
        return self.entries.get(name) or (self.entries.get(_EMBEDDINGS) if name == HEAD else None)

    def dimensions(self, name: str) -> int:
        return len(self._shape(self.entries[name].parts)) if name in self.entries else 0

    def tensor(self, name: str) -> Any:
        return self._files[name].get_tensor(name)

    def parts(self, entry: Entry) -> dict[str, Any]:
        found = {part: self.tensor(name) for part, name in entry.parts.items()}
        if entry.expert is not None:
            count = self._shape(entry.parts)[0]
            found = {p: t[entry.expert] if t.shape[:1] == (count,) else t for p, t in found.items()}
        return {p: t.t().contiguous() if entry.transposed else t for p, t in found.items()}

    def is_quantised(self, entry: Entry) -> bool:
        """Return whether the entry is stored as codes, whatever the config says."""
        plain = {"weight": self.tensor(entry.parts["weight"])} if "weight" in entry.parts else {}
        return layouts.is_quantised(plain)

    def recipe(self, entry: Entry) -> Recipe | None:
        """None unless it is stored quantised."""
        return self._recipes.get(entry.module) if self.is_quantised(entry) else None

    def weight(self, entry: Entry) -> Weight:
        try:
            found = layouts.weight_of(
                self.parts(entry), self.recipe(entry), self.quantization.layout
            )
        except (RuntimeError, ValueError, IndexError) as error:
            raise Damaged(f"has tensors whose shapes do not fit each other ({error})") from error
        return found[entry.rows] if entry.rows else found

    def state(self, original: Checkpoint, dtype: Any) -> Iterator[tuple[str, Any]]:
        """Every tensor dequantised, and named and stacked as the original's is."""
        stacks = defaultdict[str, list[tuple[Entry, str]]](list)
        for name, entry in self.entries.items():
            theirs = original.entries.get(name, entry)
            stacks[theirs.tensor].append((theirs, name))
        for name, members in stacks.items():
            first = members[0][0]
            if self.quantization.own_rounding:
                values = [self._own_rounding(member, original, dtype) for _, member in members]
            else:
                values = [self._values(self.entries[member], dtype) for _, member in members]
            if first.expert is None:
                yield name, values[0]
                continue
            experts = 1 + max(theirs.expert or 0 for theirs, _ in members)
            rows = len(values[0]) * (2 if first.rows else 1)
            stack = values[0].new_full((experts, rows, *values[0].shape[1:]), torch.nan)
            for (theirs, _), value in zip(members, values, strict=True):
                stack[theirs.expert, theirs.rows or slice(None)] = value
            turned = first.transposed or "blocks" in first.parts
            yield name, stack.mT.contiguous() if turned else stack

    def _own_rounding(self, name: str, original: Checkpoint, dtype: Any) -> Any:
        """Return the original's weight, rounded to the format in which this checkpoint has it."""
        entry, source = self.entries[name], original.counterpart(name)
        if source is None:
            return self._values(entry, dtype)
        values = original._values(source, dtype)
        recipe = self.recipe(entry)
        if recipe and self.quantization.rotated:
            return rotation.rounded(original, self, name, values.float(), recipe.weights).to(dtype)
        if recipe:
            return numbers.rounded(values.float(), recipe.weights).to(dtype)
        # An exporter may also have cast what it did not quantise, as from float16 to bfloat16.
        return values.to(self._values(entry, dtype).dtype)

    def _values(self, entry: Entry, dtype: Any) -> Any:
        try:
            weight = self.weight(entry)
        except Damaged as error:
            raise ConfigError(f"{self.folder}: {entry.label} {error}; export it again") from None
        # As they are, transformers may keep a router's bias wider than the rest.
        return weight.values().to(dtype) if weight.scheme else weight.codes
