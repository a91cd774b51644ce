"""Check that the tokenizer that transformers built gives the ids that tokenizer.json gives.

transformers 5 rebuilds a tokenizer from the class that tokenizer_config.json names, and the class's
rules need not be the file's.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ...tokenizer import Tokenizer, read_tokenizer_file

# Ordinary text only. On rare input, such as runs of spaces at the ends of a text, the classes of
# healthy models differ from their files too.
_FIRST_WORD = "The"
_TEXTS = (
    "The ferry leaves at seven, and it doesn't wait for anyone.",
    "The bill came to $1,234.56 on 17 March 2024.",
    "The function is short:\ndef area(radius):\n    return 3.14 * radius ** 2",
    "The sign said: café, Straße, мир, 東京.",
)


def misread_text(tokenizer: Tokenizer) -> str | None:
    """Return a sentence about a text that the loaded tokenizer splits unlike its tokenizer.json.

    None means that they agree on a few sample texts, or that there is no such file.
    """
    path = Path(tokenizer.folder, "tokenizer.json")
    if not path.is_file():
        return None
    written = read_tokenizer_file(tokenizer.folder)
    overrides = _stated_settings(path.with_name("tokenizer_config.json"))

    def encode_both(text: str, special: bool) -> tuple[list[int], list[int]]:
        """Return the text's ids from the loaded tokenizer, and then from the file."""
        loaded_ids = tokenizer.raw.encode(text, add_special_tokens=special)
        return loaded_ids, written.encode(text, add_special_tokens=special).ids

    # tokenizer_config.json may overrule the file on the first word, and on the special tokens.
    loaded_start = written_start = 0
    if "add_prefix_space" in overrides:
        loaded_start, written_start = map(len, encode_both(_FIRST_WORD, special=False))
    for text in _TEXTS:
        loaded_ids, written_ids = encode_both(text, special=False)
        if loaded_ids[loaded_start:] != written_ids[written_start:]:
            return _difference(tokenizer, path, text, loaded_ids, written_ids)
    if not overrides.keys() & {"add_bos_token", "add_eos_token"}:
        # Only their number is compared, as translation models choose a language's token at load.
        loaded_ids, written_ids = encode_both(_TEXTS[0], special=True)
        loaded_plain, written_plain = encode_both(_TEXTS[0], special=False)
        if len(loaded_ids) - len(loaded_plain) != len(written_ids) - len(written_plain):
            return _difference(tokenizer, path, _TEXTS[0], loaded_ids, written_ids)
    return None


def _stated_settings(path: Path) -> dict[str, Any]:
    """Return the entries of a JSON file that are not null, or none if the file is missing."""
    settings = json.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
    return {name: value for name, value in settings.items() if value is not None}


def _difference(
    tokenizer: Tokenizer, path: Path, text: str, loaded_ids: list[int], written_ids: list[int]
) -> str:
    """Return the message for a text whose ids differ, with both sets of tokens and the remedy."""
    loaded, written = map(tokenizer.raw.convert_ids_to_tokens, (loaded_ids, written_ids))
    return (
        f"its {type(tokenizer.raw).__name__} splits {text!r} into {loaded}, where {path} gives "
        f"{written}. To have every release read that file as it is written, set tokenizer_class "
        "to PreTrainedTokenizerFast in tokenizer_config.json"
    )
