"""Tiny random vision-language models, whose tokens are bytes."""

import json

import tokenizers
import torch
import transformers

_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}\n"
    "{% endfor %}a:"
)
IMAGE_TOKEN = 257


def _write(folder, model_class, config, specials, placeholder, processor, image_processor):
    """`specials` names the special tokens after the end token, of which the image's is first."""
    symbols = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({s: n for n, s in enumerate(symbols)}, []))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    raw.add_special_tokens(["<end>", *specials.values()])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw,
        eos_token="<end>",
        bos_token="<end>",
        pad_token="<end>",
        extra_special_tokens=specials,
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", placeholder)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = model_class(config)
        for name, weight in model.named_parameters():
            # transformers starts some of these at zero, which would cut the images off.
            if "connector" in name or "projector" in name or name.endswith("_gate"):
                weight.data.normal_(0, 0.03 if weight.ndim > 1 else 0.3)
        model.save_pretrained(folder)
    return folder


def _text(**settings):
    ids = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256}
    return {**_TEXT, **ids, "vocab_size": 264, "max_position_embeddings": 1024, **settings}


def idefics3(folder):
    """SmolVLM's family, which cuts an image into tiles."""
    config = transformers.Idefics3Config(
        text_config=_text(model_type="llama"),
        vision_config=_TOWER,
        scale_factor=2,
        image_token_id=IMAGE_TOKEN,
        pad_token_id=256,
    )
    specials = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    specials += ["<row_1_col_1>", "<row_1_col_2>", "<row_2_col_1>"]
    return _write(
        folder,
        transformers.Idefics3ForConditionalGeneration,
        config,
        {f"special_{number}_token": token for number, token in enumerate(specials)},
        "<image>",
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
    )


def gemma3(folder):
    """Its image tokens attend to each other in both directions."""
    config = transformers.Gemma3Config(
        text_config=_text(head_dim=16),
        vision_config=_TOWER,
        mm_tokens_per_image=4,
        image_token_index=IMAGE_TOKEN,
        boi_token_index=258,
        eoi_token_index=259,
    )
    return _write(
        folder,
        transformers.Gemma3ForConditionalGeneration,
        config,
        {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
        "<boi>",
        {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
    )


def qwen2_vl(folder):
    """It has M-RoPE, and its processor wants torchvision for videos."""
    tower = {"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "mlp_ratio": 1}
    config = transformers.Qwen2VLConfig(
        text_config=_text(rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]}),
        vision_config={**tower, "initializer_range": 0.2},
        image_token_id=IMAGE_TOKEN,
        video_token_id=258,
        vision_start_token_id=259,
    )
    return _write(
        folder,
        transformers.Qwen2VLForConditionalGeneration,
        config,
        {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "start_token": "<see>"},
        "<see><|image_pad|>.",
        {"processor_class": "Qwen2VLProcessor"},
        {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12544},
    )


def mllama(folder):
    """Its decoder reads images through cross-attention, and also has a class without the tower."""
    tower = {**_TOWER, "attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 64}
    config = transformers.MllamaConfig(
        text_config=_text(cross_attention_layers=[1], rope_scaling={"rope_type": "default"}),
        vision_config={**tower, "intermediate_layers_indices": [0]},
        image_token_index=IMAGE_TOKEN,
    )
    return _write(
        folder,
        transformers.MllamaForConditionalGeneration,
        config,
        {"image_token": "<|image|>"},
        "<|image|>",
        {"processor_class": "MllamaProcessor"},
        {"image_processor_type": "MllamaImageProcessor", "size": {"height": 32, "width": 32}},
    )
