"""Reads the variables and the literal text of a chat template from its Jinja syntax tree.

Unlike rendering, this sees every branch, whether or not any chat reaches it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import jinja2
from jinja2 import nodes

# A tag of transformers' own, which marks the assistant's text and prints nothing.
_GENERATION_TAG = re.compile(r"{%[-+\s]*(end)?generation[-+\s]*%}")

# A tokenizer has one template, or several by name.
Templates = str | Mapping[str, str]


@dataclass(frozen=True)
class TemplateVariables:
    """The names of the variables in a tokenizer's chat templates.

    Attributes:
        read: The variables whose values are used.
        defined: The variables that a template assigns itself, or takes as a macro's parameter.
    """

    read: frozenset[str]
    defined: frozenset[str]


def variables(templates: Templates) -> TemplateVariables:
    """Return the names of the variables that the templates read, and of those that they define."""
    names = [node for tree in _syntax_trees(templates) for node in tree.find_all(nodes.Name)]
    return TemplateVariables(
        read=frozenset(node.name for node in names if node.ctx == "load"),
        defined=frozenset(node.name for node in names if node.ctx in ("store", "param")),
    )


def literal_words(templates: Templates) -> set[str]:
    """Return the words in the templates' literal text, which they can print or test for.

    Renaming a variable or reformatting a template leaves these words as they are.
    """
    texts = (text for tree in _syntax_trees(templates) for text in _literals(tree))
    return {word for text in texts for word in re.findall(r"\w+", text)}


def _syntax_trees(templates: Templates) -> Iterator[nodes.Template]:
    """Yield the Jinja syntax tree of each template, skipping any with a syntax error."""
    parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    sources = [templates] if isinstance(templates, str) else templates.values()
    for source in sources:
        with suppress(jinja2.TemplateSyntaxError):  # Rendering reports it.
            yield parser.parse(_GENERATION_TAG.sub("", source))


def _literals(node: nodes.Node) -> Iterator[str]:
    """Yield the literal strings under a syntax node, except subscript keys and error messages."""
    if isinstance(node, nodes.TemplateData):
        yield node.data
    elif isinstance(node, nodes.Const) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, nodes.Getitem):
        # message["role"] and message.role are the same, so a key does not count as a literal.
        yield from _literals(node.node)
    elif not (isinstance(node, nodes.Call) and _raises_exception(node)):
        for child in node.iter_child_nodes():
            yield from _literals(child)


def _raises_exception(call: nodes.Call) -> bool:
    """Return whether this is a call of `raise_exception`, with which a template refuses a chat."""
    return isinstance(call.node, nodes.Name) and call.node.name == "raise_exception"
