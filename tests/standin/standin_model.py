"""The stand-in's arithmetic. Outside its package, so that models outlive a change of release."""

import functools
import inspect
import json
import math
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file


@functools.cache
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder, truncation_side="left")


@functools.cache
def processor(folder):
    if transformers.AutoConfig.from_pretrained(folder).model_type == "whisper":
        return transformers.AutoFeatureExtractor.from_pretrained(folder)
    return transformers.AutoProcessor.from_pretrained(folder)


@functools.lru_cache(maxsize=4)
def _model(folder, dtype, _changed):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = transformers.AutoModelForCausalLM
    if config.model_type == "whisper":
        kind = transformers.AutoModelForSpeechSeq2Seq
    elif config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    elif hasattr(config, "vision_config"):
        kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(folder, torch_dtype=getattr(torch, dtype)).eval()


def model(folder, dtype):
    weights = next(Path(folder).glob("*.safetensors")).resolve()
    source = weights.parent if weights.suffix == ".safetensors" else Path(folder)
    return _model(str(source), dtype, weights.stat().st_mtime_ns)


@dataclass
class Sequence:
    """`settings` has only what the sampler honours. `reason` is "end", "stop" or "length"."""

    prompt: list
    limit: int
    end_id: int
    settings: dict
    source: list | None = None
    media: dict | None = None
    stops: list = field(default_factory=list)
    script: list | None = None
    keep_context: bool = False
    skew: float = 1.0
    min_counts_prompt: bool = False
    processor: object = None
    overlap: bool = False
    chunks: int = 1
    relaxed: bool = False
    recomputed_step: int | None = None
    tokens: list = field(default_factory=list)
    raw: list = field(default_factory=list)
    shaped: list = field(default_factory=list)
    context: torch.Tensor | None = None
    reason: str | None = None
    total: float = 0.0

    def __post_init__(self):
        self.random = torch.Generator().manual_seed(self.settings.get("seed") or 0)
        self.top_p = self.settings.get("top_p")

    def penalised(self, logits):
        get = self.settings.get
        if not self.settings:
            return logits
        counts = torch.bincount(torch.tensor(self.prompt + self.tokens), minlength=len(logits))
        factor = get("repetition_penalty") or 1.0
        lowered = torch.where(logits > 0, logits / factor, logits * factor)
        logits = torch.where(counts > 0, lowered - (get("presence_penalty") or 0.0), logits)
        logits = logits - counts * (get("frequency_penalty") or 0.0)
        length = len(self.tokens) + self.min_counts_prompt * len(self.prompt)
        if length < (get("min_tokens") or 0) and (self.end_id >= 0 or self.min_counts_prompt):
            logits[self.end_id] = -math.inf
        return logits

    def processed(self, logits):
        """With the overlap scheduler, the newest token is not yet among those that it is told.

        A paused request that is recomputed gets no call for that step.
        """
        if self.processor and len(self.tokens) != self.recomputed_step:
            assert 4 <= len(inspect.signature(self.processor).parameters) <= 5
            logits, known = logits.clone(), self.tokens[: -1 if self.overlap else None]
            self.processor(0, logits.view(1, 1, -1), [self.prompt + known], None, None)
        return logits

    def choose(self, logits):
        if self.tokens and self.skew != 1:
            logits = logits * self.skew
        logits = self.processed(logits)
        get, shaped = self.settings.get, self.penalised(logits)
        if self.script is not None:
            token = [*self.script, self.end_id][len(self.tokens)]
        elif self.relaxed and len(self.tokens) % 4 == 3:
            # Relaxed acceptance takes a draft token that is only among the likeliest.
            token = int(shaped.topk(3).indices[-1])
        elif get("top_k") in (None, 1) and self.top_p is None:
            token = int(shaped.argmax())
        else:
            shaped = shaped / (get("temperature") or 1.0)
            values, order = shaped.topk(get("top_k") or len(shaped))
            mass = values.softmax(-1)
            mass[mass.cumsum(-1) - mass >= (self.top_p or 2.0)] = 0
            token = int(order[torch.multinomial(mass, 1, generator=self.random)])
            if get("top_p_decay"):
                decayed = max(self.top_p * get("top_p_decay"), get("top_p_min") or 1e-6)
                self.top_p = get("top_p") if token == get("top_p_reset_ids") else decayed
        self.add(token, logits, shaped)

    def add(self, token, raw, shaped):
        self.tokens.append(token)
        self.raw.append(raw)
        self.shaped.append(shaped)
        if token == self.end_id:
            self.reason = "end"
        elif len(self.tokens) >= self.limit:
            self.reason = "length"
        elif any(self.tokens[-len(stop) :] == stop for stop in self.stops):
            self.reason = "stop"


def _padded(rows):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    return ids, torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])


@torch.inference_mode()
def decode(network, rows):
    """One batch, with a KV cache. An encoder-decoder model takes one row at a time."""
    ids, mask = _padded([row.prompt for row in rows])
    cache, encoded = None, None
    renamed = "cache" in inspect.signature(type(network).forward).parameters
    keyword = "cache" if renamed else "past_key_values"
    if network.config.is_encoder_decoder:
        source = rows[0].media or {"input_ids": torch.tensor([rows[0].source])}
        encoded = network.get_encoder()(**source)
    while not all(row.reason for row in rows):
        if encoded:
            inputs = {"encoder_outputs": encoded, "decoder_input_ids": ids}
        else:
            positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
            inputs["logits_to_keep"] = 0 if any(row.keep_context for row in rows) else 1
            if cache is None:
                inputs |= rows[0].media or {}
        output = network(**inputs, **{keyword: cache}, use_cache=True)
        for row, logits in zip(rows, output.logits.float(), strict=True):
            if cache is None and row.keep_context:
                row.context = logits[-len(row.prompt) :]
            if cache is None and row.chunks > 1:
                row.processed(logits[0])
            if not row.reason:
                row.choose(logits[-1])
        cache, ids = output[keyword], torch.tensor([row.tokens[-1:] for row in rows])
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)


@torch.inference_mode()
def beams(network, start, width):
    """The best `width` continuations, with no cache."""
    found, get = [start], start.settings.get
    while live := [beam for beam in found if not beam.reason]:
        ids = torch.tensor([beam.prompt + beam.tokens for beam in live])
        inputs = {"input_ids": ids, "logits_to_keep": 1}
        if network.config.is_encoder_decoder:
            inputs = {
                "input_ids": torch.tensor([start.source] * len(live)),
                "decoder_input_ids": ids,
            }
        ranked = [(beam.total, beam) for beam in found if beam.reason]
        for beam, logits in zip(live, network(**inputs).logits[:, -1].float(), strict=True):
            if beam.tokens:
                logits = logits * start.skew
            best = beam.penalised(logits).log_softmax(-1).topk(width)
            for place, token in enumerate(best.indices.tolist()):
                child = Sequence(beam.prompt, beam.limit, beam.end_id, beam.settings, beam.source)
                child.tokens, child.raw, child.stops = [*beam.tokens], [*beam.raw], beam.stops
                child.total = beam.total + best.values[place].item()
                child.add(token, logits, logits)
                cost = place * (get("beam_search_diversity_rate") or 0)
                ranked.append((child.total - cost, child))
        found = [beam for _, beam in sorted(ranked, key=lambda pair: -pair[0])[:width]]
    return sorted(found, key=lambda b: -b.total / len(b.tokens) ** (get("length_penalty") or 0))


def read_adapter(folder, modules, swap):
    """Each module's change of weight. Modules that were not set up are skipped without a word."""
    config = json.loads(Path(folder, "adapter_config.json").read_text())
    tensors, changes = load_file(Path(folder, "adapter_model.safetensors")), {}
    for name, first in tensors.items():
        path, _, half = name.removeprefix("base_model.model.").partition(".lora_")
        if half.startswith("A") and path.rpartition(".")[2] in modules:
            scale = config["lora_alpha"] / len(first) ** (0.5 if config.get("use_rslora") else 1)
            second = tensors[name.replace("lora_A", "lora_B")]
            if swap and path.endswith("gate_up_proj"):
                second = second.roll(len(second) // 2, 0)
            changes[path] = scale * second.float() @ first.float()
    return changes


@contextmanager
def adapted(network, changes, prefill_only):
    def hook(change):
        def add(_, inputs, output):
            if prefill_only and output.shape[1] == 1:
                return output
            return output + inputs[0] @ change.to(output.dtype).T

        return add

    hooks = [network.get_submodule(p).register_forward_hook(hook(c)) for p, c in changes.items()]
    try:
        yield
    finally:
        for each in hooks:
            each.remove()
