"""Plain transformers, through `generate`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def engine(settings: dict[str, Any]) -> Iterator[Any]:
    import torch
    import transformers

    trust, device = {"trust_remote_code": settings["trust_remote_code"]}, settings["device"]
    torch.set_float32_matmul_precision("high" if settings["tf32"] else "highest")
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["tokenizer"], **trust)
    halves = settings["encoder_decoder"]
    kind = transformers.AutoModelForSeq2SeqLM if halves else transformers.AutoModelForCausalLM
    release = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    dtype = {"dtype" if release >= (4, 56) else "torch_dtype": getattr(torch, settings["dtype"])}
    model = kind.from_pretrained(
        settings["model"], attn_implementation=settings["attention"], **dtype, **trust
    )
    model.to(device).eval()
    start = [model.generation_config.decoder_start_token_id, *settings["forced"]]
    # Without the model's own sampling settings and end tokens.
    model.generation_config = transformers.GenerationConfig(
        pad_token_id=0, decoder_start_token_id=start[0]
    )

    def together(batch: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        prompts = [request["prompt"] for request in batch]
        rows = [tokenizer.encode(p) if isinstance(p, str) else p for p in prompts]
        pads = [[0] * (max(map(len, rows)) - len(row)) for row in rows]
        inputs = {
            "input_ids": [pad + row for pad, row in zip(pads, rows, strict=True)],
            "attention_mask": [pad + [1] * len(row) for pad, row in zip(pads, rows, strict=True)],
        }
        if halves:
            inputs["decoder_input_ids"] = [start + batch[0].get("prefix", [])]
        output = model.generate(
            **{name: torch.tensor(value, device=device) for name, value in inputs.items()},
            max_new_tokens=max(request["max_tokens"] for request in batch),
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tops = [logits.float().log_softmax(-1).topk(5) for logits in output.logits]
        for row, request in enumerate(batch):
            tokens = output.sequences[row, -len(tops) :].tolist()[: request["max_tokens"]]
            ends = [at for at, token in enumerate(tokens) if token in settings["end_ids"]]
            if ends and not request["ignore_eos"]:
                tokens = tokens[: ends[0] + 1]
            steps = [zip(i[row].tolist(), v[row].tolist(), strict=True) for v, i in tops]
            text = tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            yield {"text": text, "tokens": tokens, "logprobs": list(map(dict, steps))}

    size = 1 if halves else settings["max_batch_size"]
    yield lambda batch: [
        reply for at in range(0, len(batch), size) for reply in together(batch[at : at + size])
    ]
