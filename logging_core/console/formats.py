"""Matches a printed line, or a logger's call, with the expressions that filled in its numbers."""

import ast
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from explog.logging_core.console.statements import MAX_HOPS, Place, Value, key_of, name_of

_PRINTS = r"(?i)print|log|info|debug|warn|write|echo|report|desc|postfix|format|join|^str$"
_PERCENT_FIELD = r"%[-+ #0]*\d*(?:\.\d*)?[sdifeEgGr]"
_TOKEN = r"\w*\([^)]*\)|\[[^\]]*\]|\S+"

Piece = str | Value | None
"""A part of a format: its text, or what fills a field, if the source shows that."""


@dataclass(frozen=True)
class Field:
    """What a statement has put into a line, or given to a logger, and the text before it."""

    label: str
    value: Value
    start: int = 0
    text: str = ""


def fields_of_line(place: Place, line: str) -> list[Field]:
    """Return what was filled in by the innermost statement whose format fits a line."""
    for each in place.outwards():
        for call in each.calls():
            given = _of_call(call, each)
            has_text = any(isinstance(piece, str) and piece.strip() for piece in given)
            # Without a text, `fit(model, val_loader)` would fit any line.
            for pieces in _lines(given) if has_text or re.search(_PRINTS, name_of(call)) else ():
                found = _filled(pieces, line)
                if any(re.match(r"[\w.]*[\[( ]*-?\d|\{.", field.text) for field in found):
                    return found
    return []


def fields_of_call(place: Place) -> list[Field]:
    """Return the named values of a call such as `add_scalar("acc", acc)` or `log({"acc": acc})`."""
    found = []
    for call in place.calls():
        label = ""
        for piece in _of_call(call, place):
            if isinstance(piece, Value) and label:
                found.append(Field(label, piece))
            label = (piece.strip() or label) if isinstance(piece, str) else ""
    return found


def _of_call(call: ast.Call, place: Place) -> list[Piece]:
    """Return the text and the fields of what a call is given, in the order of a printed line."""
    if isinstance(call.func, ast.Attribute) and call.func.attr == "format":
        # Only the format says where its arguments stand.
        text = _text_of(call.func.value, place)
        return list(_with_braces(text, call, place))
    given = call.args
    first = _text_of(given[0], place) if given else ""
    if len(re.findall(_PERCENT_FIELD, first)) == len(given) - 1 > 0:
        return _with_percent(first, given[1:], place)  # As `logging` takes it.
    pieces = [piece for each in given for piece in (*_pieces(each, place, MAX_HOPS), " ")]
    for keyword in call.keywords:
        if keyword.arg not in ("file", "end", "flush", "sep", "refresh"):
            pieces += (keyword.arg or " ", *_pieces(keyword.value, place, 0))
    return pieces


def _pieces(node: ast.expr, place: Place, hops: int) -> list[Piece]:
    match node:
        case ast.Constant(str(text)):
            return [text]
        case ast.JoinedStr(parts):
            return [piece for each in parts for piece in _pieces(each, place, hops)]
        case ast.FormattedValue(inner):
            return [Value(inner, place)]
        case ast.BinOp(template, ast.Mod(), given) if text := _text_of(template, place):
            return _with_percent(text, getattr(given, "elts", [given]), place)
        case ast.BinOp(left, ast.Add(), right):
            pieces = _pieces(left, place, hops) + _pieces(right, place, hops)
            if any(isinstance(piece, str) for piece in pieces):
                return pieces
        case ast.Call(ast.Attribute(template, "format")) if text := _text_of(template, place):
            return list(_with_braces(text, node, place))
        case ast.Dict(keys, values):
            parts = [part for pair in zip(keys, values, strict=True) for part in pair if part]
            return [piece for each in parts for piece in _pieces(each, place, 0)]
        case ast.Name() if hops and (bound := place.binding(node)):
            if len(pieces := _pieces(bound.node, bound.place, hops - 1)) > 1:
                return pieces
    return [Value(node, place)]


def _text_of(node: ast.expr, place: Place) -> str:
    """Return a text that is written here, or that its variable was given."""
    if not isinstance(node, ast.Constant) and key_of(node) and (bound := place.binding(node)):
        if isinstance(bound.place.statement, ast.AugAssign):  # That is only its end.
            return ""
        node, place = bound.node, bound.place
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        parts = _text_of(node.left, place), _text_of(node.right, place)
        return "".join(parts) if all(parts) else ""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _with_percent(text: str, given: Sequence[ast.expr], place: Place) -> list[Piece]:
    first, *others = re.split(_PERCENT_FIELD, text.replace("%%", "\0"))
    pieces: list[Piece] = [first.replace("\0", "%")]
    for index, other in enumerate(others):
        value = Value(given[index], place) if len(given) == len(others) else None
        pieces += (value, other.replace("\0", "%"))
    return pieces


def _with_braces(text: str, call: ast.Call, place: Place) -> Iterator[Piece]:
    is_spread = any(isinstance(each, ast.Starred) for each in call.args)
    given = {} if is_spread else {str(number): each for number, each in enumerate(call.args)}
    given |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
    numbers = map(str, range(len(text)))
    for literal, field, _, _ in string.Formatter().parse(text):
        yield literal
        if field is not None:
            node = given.get(re.split(r"[.\[]", field)[0] or next(numbers))
            yield Value(_part(node, field), place) if node else None


def _part(node: ast.expr, field: str) -> ast.expr:
    """Return what a field such as `{result.rmse}` or `{0[1]}` takes of its argument."""
    for attribute, key in re.findall(r"\.(\w+)|\[(.*?)\]", field):
        index = ast.Constant(int(key) if key.isdigit() else key)
        node = ast.Attribute(node, attribute) if attribute else ast.Subscript(node, index)
    return node


def _lines(pieces: list[Piece]) -> list[list[Piece]]:
    lines: list[list[Piece]] = [[]]
    for piece in pieces:
        first, *others = re.split("[\r\n]", piece) if isinstance(piece, str) else [piece]
        lines[-1].append(first)
        lines += ([other] for other in others)
    return lines


def _filled(pieces: list[Piece], line: str) -> list[Field]:
    """Find the fields between the texts of a format. If a text is missing, it is another's line."""
    found: list[Field] = []
    waiting: list[Value | None] = []
    start, label, line = 0, "", f"{line}\n"
    for piece in (*pieces, "\n"):
        if not isinstance(piece, str):
            waiting.append(piece)
        elif text := piece.strip(" \t"):
            if (stop := line.find(text, start + bool(waiting))) < 0:
                return []
            token = _TOKEN if len(waiting) > 1 else r"[^\s:='\"].*"
            tokens = list(re.compile(token).finditer(line, start, stop))[-len(waiting) :]
            for value, each in zip(waiting, tokens, strict=False):
                found += [Field(label, value, each.start(), each[0].rstrip())] if value else []
                label = ""
            start, label, waiting = stop + len(text), text, []
    return found
