"""Where a checkpoint's tokenizer and chat template behave otherwise than the model's."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from .template_literals import literal_words
from .tokenizer import Tokenizer

_CASES = json.loads(Path(__file__).with_name("text_cases.json").read_text(encoding="utf-8"))
# What transformers gives every template. Any other variable that it only reads is a switch.
_PROVIDED = {"messages", "tools", "documents", "raise_exception", "strftime_now", "loop"}
_PROVIDED |= set(jinja2.Environment().globals)


def compare(model_dir: str, checkpoint_dir: str, trusted: bool) -> list[tuple[str, str]]:
    """Each kind of difference as its part, `tokenizer`, `length` or `template`, and a case."""
    model, checkpoint = (Tokenizer(folder, trusted) for folder in (model_dir, checkpoint_dir))
    texts = _texts(model, checkpoint)
    ids = model.raw(texts)["input_ids"]
    of_ids = _encoding(model, checkpoint, texts, ids), _decoding(model, checkpoint, ids)
    kinds = [
        *product(["tokenizer"], of_ids),
        ("length", _saved_lengths(model, checkpoint)),
        ("template", _rendering(model, checkpoint)),
    ]
    return [(part, case) for part, cases in kinds if (case := next(cases, None))]


def _chunks(items: Sequence[Any]) -> list[list[Any]]:
    return [list(items[start : start + 32]) for start in range(0, len(items), 32)]


def _texts(model: Tokenizer, checkpoint: Tokenizer) -> list[str]:
    """The corpus, both sides' added tokens, and the model's every word and most characters."""
    added = sorted({*model.raw.get_added_vocab(), *checkpoint.raw.get_added_vocab()})
    words = model.raw.batch_decode([[token] for token in range(model.size)])
    return [
        *_CASES["texts"],
        *(f"{token}a{token}b {token} c\n{token}\n" for token in added),
        *(gap.join(chunk) for gap in " \n" for chunk in _chunks(words)),
        *map("".join, _chunks([*filter(str.isprintable, map(chr, range(0x20000)))])),
    ]


def _encoding(model: Tokenizer, checkpoint: Tokenizer, texts: list[str], ids: Any) -> Iterator[str]:
    # transformers 5 puts its own rules in place of the file's, and saves those. Other readers
    # go by the file, so the checkpoint's must agree with the model in one reading or the other.
    written = [_as_written(one, texts) or ids for one in (checkpoint, model)]
    rows = zip(texts, checkpoint.raw(texts)["input_ids"], ids, *written, strict=True)
    for text, got, wanted, got_written, wanted_written in rows:
        if got == wanted and got_written != wanted:
            got, wanted = got_written, wanted_written
        if got != wanted:
            got, wanted = _parting(got, wanted, 1, 4)
            case = text if len(text) <= 80 else model.decode(wanted, special=True)
            yield (
                f"{case!r} is split with {got} {checkpoint.raw.convert_ids_to_tokens(got)} where "
                f"the model has {wanted} {model.raw.convert_ids_to_tokens(wanted)}"
            )


def _from_file(tokenizer: Tokenizer) -> Any:
    """Return the tokenizer as a reader of tokenizer.json gets it, or None without that file."""
    path = Path(tokenizer.folder, "tokenizer.json")
    return tokenizers.Tokenizer.from_file(str(path)) if path.is_file() else None


def _as_written(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    if (plain := _from_file(tokenizer)) is None:
        return []
    plain.no_padding()
    plain.no_truncation()
    return [encoding.ids for encoding in plain.encode_batch(texts)]


def _saved_lengths(model: Tokenizer, checkpoint: Tokenizer) -> Iterator[str]:
    """Yield the truncation or padding that a calibration run left in tokenizer.json.

    transformers resets both on every call, but servers that read the file themselves obey them.
    """
    original, saved = _from_file(model), _from_file(checkpoint)
    if saved is None:
        return
    if saved.truncation and saved.truncation != getattr(original, "truncation", None):
        length = saved.truncation["max_length"]
        yield f"its `truncation` cuts every prompt to {length} tokens; the model's does not"
    if saved.padding and saved.padding != getattr(original, "padding", None):
        length = saved.padding["length"]
        target = f"{length} tokens" if length else "the longest of their batch"
        yield f"its `padding` pads prompts to {target}; the model's does not"


def _decoding(model: Tokenizer, checkpoint: Tokenizer, ids: Sequence[list[int]]) -> Iterator[str]:
    if checkpoint.raw.eos_token_id != (end := model.raw.eos_token_id):
        yield f"the end token is {checkpoint.raw.eos_token_id} where the model has {end}"
    for skip, tokens in product((False, True), [*ids, *_chunks(range(model.size))]):
        got, wanted = (t.raw.decode(tokens, skip_special_tokens=skip) for t in (checkpoint, model))
        if got != wanted:
            got, wanted = _parting(got, wanted, 10, 30)
            yield f"the same ids are decoded as {got!r} where the model has {wanted!r}"


def _rendering(model: Tokenizer, checkpoint: Tokenizer) -> Iterator[str]:
    if bool(model.raw.chat_template) != bool(checkpoint.raw.chat_template):
        yield f"only the {'model' if model.raw.chat_template else 'checkpoint'} has a chat template"
    rendered = []
    for (given, arguments), (chat, messages) in product(_arguments(model), _CASES["chats"].items()):
        got, wanted = (_rendered(one, messages, arguments) for one in (checkpoint, model))
        rendered += [text for text in (got, wanted) if isinstance(text, str)]
        case = f"a chat with {chat}{given and f', given {given},'}"
        if isinstance(wanted, Exception):
            # A plain TemplateError is the template's own refusal. A crash is nothing to keep to.
            if type(wanted) is jinja2.TemplateError and isinstance(got, str):
                yield f"{case} is rendered, where the model refuses it: {wanted}"
        elif any(str(m["content"]) in wanted for m in messages if type(m["content"]) is not str):
            continue  # Nor is Python's spelling of a null or a list.
        elif isinstance(got, Exception):
            yield f"{case} cannot be rendered: {got}"
        elif got != wanted:
            got, wanted = _parting(got, wanted, 30, 60)
            yield f"{case} is rendered with {got!r} where the model has {wanted!r}"
    yield from _unreached_differences(model, checkpoint, "\n".join(rendered))


def _unreached_differences(model: Tokenizer, checkpoint: Tokenizer, rendered: str) -> Iterator[str]:
    """Yield the words that only one template has, in a branch that none of our chats reached."""
    words = {
        "model": literal_words(model.raw.chat_template or ""),
        "checkpoint": literal_words(checkpoint.raw.chat_template or ""),
    }
    shared = words["model"] & words["checkpoint"]
    for owner, literals in words.items():
        if unreached := sorted(word for word in literals - shared if word not in rendered):
            yield (
                f"only the {owner}'s chat template has the words {unreached[:8]}, in a branch "
                "that none of our sample chats reaches"
            )


def _arguments(model: Tokenizer) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The usual ones, each switch of the model's template both ways, and each named template."""
    yield from _CASES["arguments"].items()
    names, named = model.template_variables, model.raw.chat_template
    own = names["load"] - names["store"] - names["param"] - _PROVIDED
    switches = product(sorted(name for name in own if not name.endswith("_token")), (True, False))
    templates = product(["chat_template"], named if isinstance(named, dict) else ())
    yield from ((f"{name}={value}", {name: value}) for name, value in (*switches, *templates))


def _rendered(tokenizer: Tokenizer, messages: Any, arguments: Mapping[str, Any]) -> str | Exception:
    try:
        return tokenizer.render(messages, arguments)
    except Exception as error:  # a template is a program, and may raise anything
        return error


def _parting(got: Any, wanted: Any, before: int, after: int) -> tuple[Any, Any]:
    """Both sequences around their first difference."""
    at = next(at for at, (one, other) in enumerate(zip_longest(got, wanted)) if one != other)
    return got[max(at - before, 0) : at + after], wanted[max(at - before, 0) : at + after]
