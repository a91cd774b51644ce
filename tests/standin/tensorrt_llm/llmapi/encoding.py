"""`LLM(encode_only=True)`: one packed forward pass, for the two families that have a class."""

from types import SimpleNamespace

import torch
import transformers


class Encoder:
    def __init__(self, folder, config, args, tokenizer):
        self.args, self.tokenizer = args, tokenizer
        [architecture] = (args.model_kwargs or config)["architectures"]
        if architecture == "BertForSequenceClassification":
            kind = transformers.AutoModelForSequenceClassification
            self.network = kind.from_pretrained(folder).half()
        elif architecture == "Qwen3ForTextEmbedding":
            dtype = getattr(torch, config.get("dtype") or config["torch_dtype"])
            self.network = transformers.AutoModel.from_pretrained(folder).to(dtype)
        else:
            raise ValueError(f"Unknown architecture for AutoModelForCausalLM: {architecture}")

    @torch.inference_mode()
    def encode(self, inputs, token_type_ids=None):
        if len(inputs) > (self.args.max_batch_size or 2048):
            raise ValueError("Batch size exceeds max_batch_size")
        rows = [self.tokenizer.encode(row) if isinstance(row, str) else row for row in inputs]
        lengths = list(map(len, rows))
        if sum(lengths) > (self.args.max_num_tokens or 8192):
            raise ValueError("Total tokens across the batch exceeds max_num_tokens")
        if token_type_ids is None:
            token_type_ids = torch.zeros(sum(lengths), dtype=torch.int32)
        outputs = []
        for ids, types in zip(rows, token_type_ids.split(lengths), strict=True):
            if self.network.config.model_type == "bert":
                logits = self.network(torch.tensor([ids]), token_type_ids=types[None]).logits[0]
            else:
                state = self.network(torch.tensor([ids])).last_hidden_state[0, -1]
                logits = torch.nn.functional.normalize(state.float(), dim=0)
            outputs.append(SimpleNamespace(logits=logits.float(), prompt_token_ids=ids))
        return outputs
