"""What the models really believe, by plain transformers in float32, and small models to try."""

import functools
import json
import shutil

import torch
import transformers
from safetensors.torch import save_file


@functools.cache
def network(folder):
    two_halves = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if two_halves else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder).float().eval()


@torch.inference_mode()
def logprobs(llm, prompt_ids, tokens, changes=None):
    """A row for each of `tokens`: the distribution that it was drawn from."""
    model = network(llm.deployment.model_dir)
    if model.config.is_encoder_decoder:
        forced = model.generation_config.forced_bos_token_id
        start = [model.config.decoder_start_token_id, *([] if forced is None else [forced])]
        inputs = {"input_ids": [prompt_ids], "decoder_input_ids": [[*start, *tokens[:-1]]]}
    else:
        inputs = {"input_ids": [[*prompt_ids, *tokens[:-1]]]}
    weights = {name: model.get_parameter(name) + more for name, more in (changes or {}).items()}
    inputs = {name: torch.tensor(ids) for name, ids in inputs.items()}
    logits = torch.func.functional_call(model, weights, kwargs=inputs).logits
    return logits[0, -len(tokens) :].log_softmax(-1)


def chosen(rows, tokens):
    return [row[token].item() for row, token in zip(rows, tokens, strict=True)]


def write_model(folder, config, tokenizer_dir):
    torch.manual_seed(0)
    two_halves = config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if two_halves else transformers.AutoModelForCausalLM
    kind.from_config(config).save_pretrained(folder)
    for path in tokenizer_dir.glob("*token*.json"):
        shutil.copy(path, folder)
    return folder


def write_llama(folder, tokenizer_dir):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, vocab_size=49152, initializer_range=0.3, eos_token_id=2
    )
    return write_model(folder, config, tokenizer_dir)


def write_adapter(folder, model_dir, seed, targets=("q_proj", "v_proj", "up_proj"), **more):
    """Returns what it adds to each weight."""
    rank, alpha, random = 8, 16, torch.Generator().manual_seed(seed)
    tensors, changes = {}, {}
    for name, module in network(str(model_dir)).named_modules():
        if name.endswith(targets):
            first = torch.randn(rank, module.in_features, generator=random)
            second = torch.randn(module.out_features, rank, generator=random)
            second *= 0.04 * module.weight.detach().std()
            tensors[f"base_model.model.{name}.lora_A.weight"] = first
            tensors[f"base_model.model.{name}.lora_B.weight"] = second
            changes[f"{name}.weight"] = alpha / rank * second @ first
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | more))
    save_file(tensors, folder / "adapter_model.safetensors")
    return changes
