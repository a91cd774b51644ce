"""SmolLM2 with a template for tools and reasoning, of which it knows nothing."""

import json
from pathlib import Path

from . import models

TEMPLATE = Path(__file__).with_name("tools.jinja").read_text(encoding="utf-8")
# Parsers look these up in the vocabulary, so they take the places of unused tokens.
_MARKS = {
    "<jupyter_start>": "<think>",
    "<jupyter_text>": "</think>",
    "<jupyter_code>": "<tool_call>",
    "<jupyter_output>": "</tool_call>",
}


def write(folder, template=TEMPLATE):
    folder.mkdir(parents=True)
    source = models.folder(models.SMOLLM)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (folder / name).symlink_to(source / name)
    tokenizer, config = (
        json.loads((source / name).read_text(encoding="utf-8"))
        for name in ("tokenizer.json", "tokenizer_config.json")
    )
    for added in (*tokenizer["added_tokens"], *config["added_tokens_decoder"].values()):
        if added["content"] in _MARKS:
            added.update(content=_MARKS[added["content"]], special=False)
    vocab = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {_MARKS.get(token, token): at for token, at in vocab.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder
