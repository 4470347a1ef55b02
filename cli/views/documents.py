"""A table as CSV, Markdown or LaTeX. Whatever came from a log stays text in each."""

import csv
import io
import re
import string
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from explog.logging_core.log.format import printable

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")

# All of these work without a package, in LaTeX's default font encoding.
_LATEX = {sign: f"\\{sign}" for sign in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "[": "{[}",  # At the start of a row, it and the star would belong to the line break before.
    "*": "{*}",
    "±": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{MICRO SIGN}": r"$\mu$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi"
_GREEK += " mathrm{o} pi rho varsigma sigma tau upsilon phi chi psi omega"
_LATEX |= {chr(code): f"$\\{name}$" for code, name in enumerate(_GREEK.split(), 0x3B1)}


@dataclass(frozen=True)
class Sheet:
    heads: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int
    """How many columns at the left hold names. The others hold figures."""


def as_csv(sheet: Sheet) -> str:
    """The cells must be safe for a spreadsheet already."""
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([sheet.heads, *sheet.rows])
    return text.getvalue().removesuffix("\n")


def as_markdown(sheet: Sheet) -> str:
    cells = [[_MARKDOWN.sub(r"\\\g<0>", c) for c in row] for row in (sheet.heads, *sheet.rows)]
    heads, *rows = _padded(cells, sheet.names)
    dashes = ["-" * (cell_len(head) + 1) for head in heads]
    rule = [f":{d}" if place < sheet.names else f"{d}:" for place, d in enumerate(dashes)]
    first, *others = (f"| {' | '.join(row)} |" for row in (heads, *rows))
    return "\n".join([first, f"|{'|'.join(rule)}|", *others])


def as_latex(sheet: Sheet, comments: Sequence[str] = ()) -> str:
    """Return a `tabular` that needs no package."""
    cells = [list(map(_latex, row)) for row in (sheet.heads, *sheet.rows)]
    for row in cells[1:]:
        row[sheet.names :] = (re.sub(r"^-(?=\d)", "$-$", cell) for cell in row[sheet.names :])
    heads, *rows = (" & ".join(row) + r" \\" for row in _padded(cells, sheet.names))
    kinds = "l" * sheet.names + "r" * (len(sheet.heads) - sheet.names)
    begin, rule, end = rf"\begin{{tabular}}{{{kinds}}}", r"\hline", r"\end{tabular}"
    # TeX reads ^^M as the end of a line.
    remarks = (f"% {printable(comment).replace('^', '^ ')}" for comment in comments)
    return "\n".join([*remarks, begin, rule, heads, rule, *rows, rule, end])


def _latex(text: str) -> str:
    spelled = "".join(map(_latex_letter, unicodedata.normalize("NFC", text)))
    return re.sub(r"([-',])(?=\1)", r"\1{}", spelled)  # Two of them would fuse to another sign.


def _latex_letter(letter: str) -> str:
    if letter in _LATEX or letter.isascii():
        return _LATEX.get(letter, letter)
    parts = unicodedata.normalize("NFD", letter)
    if parts[0] in string.ascii_letters and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return f"{{[}}U+{ord(letter):04X}]"  # pdfLaTeX stops at a letter that it has no font for.


def _padded(rows: Sequence[Sequence[str]], names: int) -> list[list[str]]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad(place: int, cell: str) -> str:
        gap = " " * (widths[place] - cell_len(cell))
        return cell + gap if place < names else gap + cell

    return [[pad(*each) for each in enumerate(row)] for row in rows]
