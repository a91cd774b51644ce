"""Finds where a checkpoint's tokenizer or chat template behaves differently from the model's."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from .template_syntax import literal_words
from .tokenizer import Tokenizer

# Sample `texts` to encode, and sample `chats` to render with each set of template `arguments`.
_CASES = json.loads(Path(__file__).with_name("text_cases.json").read_text(encoding="utf-8"))
# What transformers gives every template. Any other variable that it only reads is a switch.
_PROVIDED = {"messages", "tools", "documents", "raise_exception", "strftime_now", "loop"}
_PROVIDED |= set(jinja2.Environment().globals)
_CHUNK_SIZE = 32
# The first two planes of Unicode, which have most characters that are in use.
_CODE_POINTS = 0x20000
# A message quotes a text whole up to this many characters, and lists up to this many words.
_LONGEST_QUOTE = 80
_MOST_WORDS_LISTED = 8


def compare(model_dir: str, checkpoint_dir: str, trusted: bool) -> list[tuple[str, str]]:
    """Compare the tokenizers and chat templates of two folders, and return the differences.

    There is at most one (component, description) each for encoding and decoding (both
    "tokenizer"), saved truncation or padding ("length") and chat rendering ("template").
    `trusted` allows a tokenizer's own code to run.
    """
    model, checkpoint = Tokenizer(model_dir, trusted), Tokenizer(checkpoint_dir, trusted)
    texts = _sample_texts(model, checkpoint)
    model_ids = model.raw(texts)["input_ids"]
    searches = [
        ("tokenizer", _encoding_differences(model, checkpoint, texts, model_ids)),
        ("tokenizer", _decoding_differences(model, checkpoint, model_ids)),
        ("length", _saved_length_differences(model, checkpoint)),
        ("template", _rendering_differences(model, checkpoint)),
    ]
    differences = []
    for component, descriptions in searches:
        if first := next(descriptions, None):
            differences.append((component, first))
    return differences


def _chunks(items: Sequence[Any]) -> list[list[Any]]:
    """Split the items into consecutive lists of 32, of which the last may be shorter."""
    return [list(items[start : start + _CHUNK_SIZE]) for start in range(0, len(items), _CHUNK_SIZE)]


def _sample_texts(model: Tokenizer, checkpoint: Tokenizer) -> list[str]:
    """Return the texts on which to compare two tokenizers.

    They cover the bundled samples, the added tokens of both, every token of the model's
    vocabulary, and most printable characters.
    """
    added = sorted({*model.raw.get_added_vocab(), *checkpoint.raw.get_added_vocab()})
    words = model.raw.batch_decode([[token] for token in range(model.size)])
    characters = [chr(code) for code in range(_CODE_POINTS) if chr(code).isprintable()]
    return [
        *_CASES["texts"],
        *(f"{token}a{token}b {token} c\n{token}\n" for token in added),
        *(separator.join(chunk) for separator in (" ", "\n") for chunk in _chunks(words)),
        *("".join(chunk) for chunk in _chunks(characters)),
    ]


def _encoding_differences(
    model: Tokenizer, checkpoint: Tokenizer, texts: list[str], model_ids: Any
) -> Iterator[str]:
    """Yield a description of each text that the checkpoint does not encode to its `model_ids`.

    The tokenizers are compared both as transformers loads them and as tokenizer.json has them.
    """
    # transformers 5 puts its own rules in place of the file's, and saves those. Other readers
    # go by the file, so the checkpoint's must agree with the model in one reading or the other.
    checkpoint_file_ids = _encode_by_file(checkpoint, texts) or model_ids
    model_file_ids = _encode_by_file(model, texts) or model_ids
    checkpoint_ids = checkpoint.raw(texts)["input_ids"]
    rows = zip(texts, checkpoint_ids, model_ids, checkpoint_file_ids, model_file_ids, strict=True)
    for text, actual, expected, actual_by_file, expected_by_file in rows:
        if actual == expected and actual_by_file != expected:
            actual, expected = actual_by_file, expected_by_file
        if actual != expected:
            actual, expected = _around_first_difference(actual, expected, before=1, after=4)
            quote = text if len(text) <= _LONGEST_QUOTE else model.decode(expected, special=True)
            yield (
                f"{quote!r} is split with {actual} {checkpoint.raw.convert_ids_to_tokens(actual)} "
                f"where the model has {expected} {model.raw.convert_ids_to_tokens(expected)}"
            )


def _load_tokenizer_json(tokenizer: Tokenizer) -> Any:
    """Load the folder's tokenizer.json without transformers. Return None if there is none."""
    path = Path(tokenizer.folder, "tokenizer.json")
    return tokenizers.Tokenizer.from_file(str(path)) if path.is_file() else None


def _encode_by_file(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Return each text's ids by tokenizer.json alone, unpadded and whole; [] without that file."""
    file_tokenizer = _load_tokenizer_json(tokenizer)
    if file_tokenizer is None:
        return []
    file_tokenizer.no_padding()
    file_tokenizer.no_truncation()
    return [encoding.ids for encoding in file_tokenizer.encode_batch(texts)]


def _saved_length_differences(model: Tokenizer, checkpoint: Tokenizer) -> Iterator[str]:
    """Describe any truncation or padding in the checkpoint's tokenizer.json that the model lacks.

    A calibration run may leave those behind. transformers resets both on every call, but servers
    that read the file themselves obey them.
    """
    original, saved = _load_tokenizer_json(model), _load_tokenizer_json(checkpoint)
    if saved is None:
        return
    if saved.truncation and saved.truncation != getattr(original, "truncation", None):
        length = saved.truncation["max_length"]
        yield f"its `truncation` cuts every prompt to {length} tokens; the model's does not"
    if saved.padding and saved.padding != getattr(original, "padding", None):
        length = saved.padding["length"]
        target = f"{length} tokens" if length else "the longest of their batch"
        yield f"its `padding` pads prompts to {target}; the model's does not"


def _decoding_differences(
    model: Tokenizer, checkpoint: Tokenizer, ids: Sequence[list[int]]
) -> Iterator[str]:
    """Describe a different end token, and each run of ids that the tokenizers decode differently.

    The runs are those in `ids` and the whole vocabulary, each with and without special tokens.
    """
    model_end, checkpoint_end = model.raw.eos_token_id, checkpoint.raw.eos_token_id
    if checkpoint_end != model_end:
        yield f"the end token is {checkpoint_end} where the model has {model_end}"
    for skip_special, tokens in product((False, True), [*ids, *_chunks(range(model.size))]):
        actual = checkpoint.raw.decode(tokens, skip_special_tokens=skip_special)
        expected = model.raw.decode(tokens, skip_special_tokens=skip_special)
        if actual != expected:
            actual, expected = _around_first_difference(actual, expected, before=10, after=30)
            yield f"the same ids are decoded as {actual!r} where the model has {expected!r}"


def _rendering_differences(model: Tokenizer, checkpoint: Tokenizer) -> Iterator[str]:
    """Describe each sample chat that the two chat templates render differently.

    Then describe the words that only one template has, in branches that no sample reached.
    """
    if bool(model.raw.chat_template) != bool(checkpoint.raw.chat_template):
        yield f"only the {'model' if model.raw.chat_template else 'checkpoint'} has a chat template"
    renderings = []
    samples = product(_template_arguments(model), _CASES["chats"].items())
    for (arguments_name, arguments), (chat_name, messages) in samples:
        actual = _try_render(checkpoint, messages, arguments)
        expected = _try_render(model, messages, arguments)
        renderings += [text for text in (actual, expected) if isinstance(text, str)]
        case = f"a chat with {chat_name}"
        if arguments_name:
            case += f", given {arguments_name},"
        if isinstance(expected, Exception):
            # A plain TemplateError is a deliberate refusal. The checkpoint need not match a crash.
            if type(expected) is jinja2.TemplateError and isinstance(actual, str):
                yield f"{case} is rendered, where the model refuses it: {expected}"
        elif _prints_python_value(expected, messages):
            continue  # That is an accident of the model's template, which need not be matched.
        elif isinstance(actual, Exception):
            yield f"{case} cannot be rendered: {actual}"
        elif actual != expected:
            actual, expected = _around_first_difference(actual, expected, before=30, after=60)
            yield f"{case} is rendered with {actual!r} where the model has {expected!r}"
    yield from _unreached_differences(model, checkpoint, "\n".join(renderings))


def _prints_python_value(rendered: str, messages: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the rendered chat has a message's null or list content as Python spells it."""
    contents = [message["content"] for message in messages]
    return any(str(content) in rendered for content in contents if type(content) is not str)


def _unreached_differences(model: Tokenizer, checkpoint: Tokenizer, rendered: str) -> Iterator[str]:
    """Describe the literal words that only one chat template has, and that are not in `rendered`.

    `rendered` is the text of all our sample chats, so these are in branches that none reached.
    """
    words = {
        "model": literal_words(model.raw.chat_template or ""),
        "checkpoint": literal_words(checkpoint.raw.chat_template or ""),
    }
    shared = words["model"] & words["checkpoint"]
    for owner, literals in words.items():
        unreached = sorted(word for word in literals - shared if word not in rendered)
        if unreached:
            yield (
                f"only the {owner}'s chat template has the words {unreached[:_MOST_WORDS_LISTED]}, "
                "in a branch that none of our sample chats reaches"
            )


def _template_arguments(model: Tokenizer) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each set of chat template arguments to try, as (description, arguments).

    They are the bundled sets, each switch of the model's template as True and as False, and the
    choice of each of its named templates.
    """
    yield from _CASES["arguments"].items()
    variables = model.template_variables
    for name in sorted(variables.read - variables.defined - _PROVIDED):
        if not name.endswith("_token"):
            for value in (True, False):
                yield f"{name}={value}", {name: value}
    if isinstance(model.raw.chat_template, dict):
        for template_name in model.raw.chat_template:
            yield f"chat_template={template_name}", {"chat_template": template_name}


def _try_render(
    tokenizer: Tokenizer, messages: Any, arguments: Mapping[str, Any]
) -> str | Exception:
    """Return the chat as the tokenizer's template renders it, or the exception that it raises."""
    try:
        return tokenizer.render(messages, arguments)
    except Exception as error:  # A template is a program, and may raise anything.
        return error


def _around_first_difference(
    actual: Any, expected: Any, before: int, after: int
) -> tuple[Any, Any]:
    """Return a slice of each of two unequal sequences, around the first position that differs.

    A slice has up to `before` items before that position, and up to `after` from it on.
    """
    pairs = enumerate(zip_longest(actual, expected))
    position = next(index for index, (left, right) in pairs if left != right)
    window = slice(max(position - before, 0), position + after)
    return actual[window], expected[window]
