"""Runs plain transformers through its `generate`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

LOGPROBS_PER_STEP = 5


@contextmanager
def engine(settings: dict[str, Any]) -> Iterator[Any]:
    """Load the model, and yield a function that maps a batch of requests to greedy replies."""
    import torch
    import transformers

    trust = {"trust_remote_code": settings["trust_remote_code"]}
    device, is_encoder_decoder = settings["device"], settings["encoder_decoder"]
    torch.set_float32_matmul_precision("high" if settings["tf32"] else "highest")
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["tokenizer"], **trust)
    if is_encoder_decoder:
        model_class = transformers.AutoModelForSeq2SeqLM
    else:
        model_class = transformers.AutoModelForCausalLM
    release = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    dtype = {"dtype" if release >= (4, 56) else "torch_dtype": getattr(torch, settings["dtype"])}
    model = model_class.from_pretrained(
        settings["model"], attn_implementation=settings["attention"], **dtype, **trust
    )
    model.to(device).eval()
    decoder_start = [model.generation_config.decoder_start_token_id, *settings["forced"]]
    # This drops the model's own sampling settings and end tokens.
    model.generation_config = transformers.GenerationConfig(
        pad_token_id=0, decoder_start_token_id=decoder_start[0]
    )

    def run_batch(batch: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Decode the requests as one left-padded batch, and yield the reply to each."""
        prompts = [request["prompt"] for request in batch]
        rows = [
            tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts
        ]
        pads = [[0] * (max(map(len, rows)) - len(row)) for row in rows]
        inputs = {
            "input_ids": [pad + row for pad, row in zip(pads, rows, strict=True)],
            "attention_mask": [pad + [1] * len(row) for pad, row in zip(pads, rows, strict=True)],
        }
        if is_encoder_decoder:
            inputs["decoder_input_ids"] = [decoder_start + batch[0].get("prefix", [])]
        output = model.generate(
            **{name: torch.tensor(value, device=device) for name, value in inputs.items()},
            max_new_tokens=max(request["max_tokens"] for request in batch),
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tops = [logits.float().log_softmax(-1).topk(LOGPROBS_PER_STEP) for logits in output.logits]
        for row, request in enumerate(batch):
            tokens = output.sequences[row, -len(tops) :].tolist()[: request["max_tokens"]]
            ends = [index for index, token in enumerate(tokens) if token in settings["end_ids"]]
            if ends and not request["ignore_eos"]:
                tokens = tokens[: ends[0] + 1]
            steps = [
                dict(zip(ids[row].tolist(), values[row].tolist(), strict=True))
                for values, ids in tops
            ]
            text = tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            yield {"text": text, "tokens": tokens, "logprobs": steps}

    def generate(requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Run the requests in batches of the engine's size, and return their replies in order."""
        batch_size = 1 if is_encoder_decoder else settings["max_batch_size"]
        replies: list[dict[str, Any]] = []
        for start in range(0, len(requests), batch_size):
            replies += run_batch(requests[start : start + batch_size])
        return replies

    yield generate
