"""Builds HTML in which any string is plain text, unless `tag` made it."""

from collections.abc import Iterable
from html import escape

from explog.logging_core.log.format import printable


class Markup(str):
    """HTML that needs no more escaping."""


def tag(selector: str, *children: str | None, style: str = "") -> Markup:
    """Return an element, given as `name.class.class`. Children that are None are left out."""
    name, *classes = selector.split(".")
    attributes = {"class": " ".join(classes), "style": style}
    opening = "".join(f' {key}="{escape(text)}"' for key, text in attributes.items() if text)
    inner = (
        c if isinstance(c, Markup) else escape(printable(c)) for c in children if c is not None
    )
    return Markup(f"<{name}{opening}>{''.join(inner)}</{name}>")


def row(name: str, cells: Iterable[str], selector: str = "tr") -> Markup:
    return tag(selector, tag("th", name), *(tag("td", cell) for cell in cells))


def table(kind: str, heads: Iterable[str], rows: Iterable[Markup]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", head) for head in heads)))
    return tag("div.scroll", tag(f"table.{kind}", head, tag("tbody", *rows)))
