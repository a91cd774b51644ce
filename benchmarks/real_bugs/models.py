"""The model of each bug: a trained one under another config, or a tiny one with random weights."""

import json
import tempfile
from pathlib import Path

from ..setting import MODELS

SOURCES = MODELS | {
    "granite-4.0": {
        "model": "ibm-granite/granite-4.0-350m",
        "revision": "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2",
    }
}
# What the configs of the models with random weights have in common.
TINY = {
    "vocab_size": 4096, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4,
    "num_attention_heads": 4, "max_position_embeddings": 8192, "tie_word_embeddings": False,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2,
}  # fmt: skip


def model_folder(bug, models, work):
    """Return the folder of the bug's model under `work`, making it on first use.

    `models` is the store that finds or downloads trained models and tokenizers.
    """
    folder = work / "models" / bug.name
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    row = SOURCES[bug.weights or bug.tokenizer]
    source = models.locate(row["model"], row["revision"], weights=bool(bug.weights))
    if bug.weights:
        _write_json(draft / "config.json", _read_json(source / "config.json"), bug.config)
        _copy_weights(source, draft)
    else:
        _write_json(draft / "config.json", TINY, bug.config)
        _write_random_weights(draft)
    _write_tokenizer(source, draft)
    settings = _read_json(source / "tokenizer_config.json")
    _write_json(draft / "tokenizer_config.json", settings, bug.tokenizer_config)
    return draft.rename(folder)


def _read_json(path):
    """Return the contents of a JSON file."""
    return json.loads(path.read_text(encoding="utf-8"))


def _write_json(path, original, changes):
    """Write a mapping with these changes as JSON, without the keys that they set to None."""
    kept = [key for key in original | changes if changes.get(key, "") is not None]
    path.write_text(json.dumps({key: (original | changes)[key] for key in kept}, indent=2))


def _write_tokenizer(source, folder):
    """Give the folder the source's tokenizer.json, cut to the size of its own vocabulary.

    A whole vocabulary would take nine tenths of a tiny model's time.
    """
    size = _read_json(folder / "config.json")["vocab_size"]
    tokenizer = _read_json(source / "tokenizer.json")
    bpe = tokenizer["model"]
    vocab = {token: token_id for token, token_id in bpe["vocab"].items() if token_id < size}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in bpe["merges"]]
    merges = [" ".join(pair) for pair in pairs if {*pair, "".join(pair)} <= vocab.keys()]
    bpe |= {"vocab": vocab, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def _write_random_weights(folder):
    """Add the weights that `no_weights` makes to a folder that has a config."""
    from pytest_trtllm.backends.transformers.synthetic import synthesize

    synthesize(str(folder), None, False, str(folder))


def _copy_weights(source, folder):
    """Give the folder the source's weights, such that it computes the same under its own config."""
    config = _read_json(folder / "config.json")
    if not config.get("scale_attn_by_inverse_layer_idx"):
        (folder / "model.safetensors").symlink_to((source / "model.safetensors").resolve())
        return
    from safetensors.torch import load_file, save_file

    # That setting divides each layer's attention logits by its number. The queries make up for it.
    weights = load_file(source / "model.safetensors")
    for name, weight in weights.items():
        if ".c_attn." in name:
            layer = int(name.split(".")[-4])
            weight[..., : config["n_embd"]] *= layer + 1
    halves = {name: weight.half() for name, weight in weights.items()}
    save_file(halves, folder / "model.safetensors", {"format": "pt"})
