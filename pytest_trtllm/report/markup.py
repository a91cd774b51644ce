"""HTML in which a plain string is always text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import TypeAlias

from .escapes import visible

_VOID = ("input", "meta")


@dataclass(frozen=True)
class Markup:
    html: str


Content: TypeAlias = "Markup | str | Iterable[Content] | None"


def tag(element: str, *content: Content, **attributes: object) -> Markup:
    """`class_` is written as class, and `aria_label` as aria-label. None leaves one out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{escape(visible(str(value)))}"'
        for name, value in attributes.items()
        if value is not None
    )
    rest = "" if element in _VOID else f"{_html(content)}</{element}>"
    return Markup(f"<{element}{written}>{rest}")


def _html(content: Content) -> str:
    if isinstance(content, Markup):
        return content.html
    if isinstance(content, str):
        return escape(visible(content))
    return "".join(map(_html, content or ()))
