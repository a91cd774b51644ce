"""The fixed pieces of text in a chat template, whether or not any chat reaches them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import jinja2
from jinja2 import nodes

# A tag of transformers' own, which marks the assistant's text and prints nothing.
_GENERATION_TAG = re.compile(r"{%[-+\s]*(end)?generation[-+\s]*%}")


def parsed(templates: str | Mapping[str, str]) -> Iterator[nodes.Template]:
    """Yield the syntax tree of a tokenizer's one template, or of each of its named ones."""
    parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    for source in [templates] if isinstance(templates, str) else templates.values():
        with suppress(jinja2.TemplateSyntaxError):  # Rendering reports it.
            yield parser.parse(_GENERATION_TAG.sub("", source))


def literal_words(templates: str | Mapping[str, str]) -> set[str]:
    """Return the words that the templates can print or test for.

    Renaming a variable or laying the template out anew leaves them as they are.
    """
    texts = (text for tree in parsed(templates) for text in _literals(tree))
    return {word for text in texts for word in re.findall(r"\w+", text)}


def _literals(node: nodes.Node) -> Iterator[str]:
    if isinstance(node, nodes.TemplateData):
        yield node.data
    elif isinstance(node, nodes.Const) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, nodes.Getitem):
        # message["role"] and message.role are the same, so a key is no literal.
        yield from _literals(node.node)
    elif not (isinstance(node, nodes.Call) and _is_refusal(node)):
        for child in node.iter_child_nodes():
            yield from _literals(child)


def _is_refusal(call: nodes.Call) -> bool:
    return isinstance(call.node, nodes.Name) and call.node.name == "raise_exception"
