"""The table of `explog ls` as CSV, Markdown or LaTeX. What came from a log stays text in each."""

import csv
import io
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.cells import cell_len

from explog.cli.views.listing import cells, group_table, long_head, relative, remarks, whole_columns
from explog.logging_core.analysis.query import Answer
from explog.logging_core.analysis.results import ARGUMENT, METRIC, Column
from explog.logging_core.analysis.settings import as_number, spelled
from explog.logging_core.analysis.units import UNKNOWN
from explog.logging_core.log.format import escape, parse_number, printable
from explog.logging_core.names import plain_name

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


def as_csv(found: Answer, folder: Path) -> str:
    """Give every digit, and as heads the keys by which a program can ask for these columns."""
    columns = _exact_groups(found) if found.pools else _exact_runs(found, folder)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(zip(*columns, strict=True))
    return text.getvalue().removesuffix("\n")


def as_markdown(found: Answer, folder: Path) -> str:
    table, names = _sheet(found, folder)
    heads, *rows = _padded([[_MARKDOWN.sub(r"\\\g<0>", c) for c in row] for row in table], names)
    dashes = ["-" * (cell_len(head) + 1) for head in heads]
    rule = [f":{d}" if place < names else f"{d}:" for place, d in enumerate(dashes)]
    first, *others = (f"| {' | '.join(row)} |" for row in (heads, *rows))
    return "\n".join([first, f"|{'|'.join(rule)}|", *others])


def as_latex(found: Answer, folder: Path) -> str:
    """Return a `tabular` that needs no package."""
    table, names = _sheet(found, folder)
    texts = [list(map(_latex, row)) for row in table]
    for row in texts[1:]:
        row[names:] = (re.sub(r"^-(?=\d)", "$-$", cell) for cell in row[names:])
    heads, *rows = (" & ".join(row) + r" \\" for row in _padded(texts, names))
    kinds = "l" * names + "r" * (len(texts[0]) - names)
    begin, rule, end = rf"\begin{{tabular}}{{{kinds}}}", r"\hline", r"\end{tabular}"
    # TeX reads ^^M as the end of a line.
    comments = (f"% {remark.replace('^', '^ ')}" for remark in remarks(found, folder))
    return "\n".join([*comments, begin, rule, heads, rule, *rows, rule, end])


def _sheet(found: Answer, folder: Path) -> tuple[Sequence[Sequence[str]], int]:
    """Return the heads and rows for a reader, and how many columns at the left hold names."""
    if found.pools:
        return group_table(found), len(found.by)
    table, columns = found.table, whole_columns(found, only_telling=True)
    logs = [printable(relative(run.path, folder)) for run in table.runs]
    rows = list(zip(logs, *(cells(table, column) for column in columns), strict=True))
    heads = ["log", *(long_head(table, column) for column in columns)]
    names = 2 + sum(column.kind == ARGUMENT for column in columns)
    return [heads, *(rows[index] for index in found.order)], names


def _exact_runs(found: Answer, folder: Path) -> Iterator[list[str]]:
    table, columns = found.table, whole_columns(found, only_telling=False)
    yield ["log", *(_exact(relative(table.runs[index].path, folder)) for index in found.order)]
    for key, column in zip(_keys(columns), columns, strict=True):
        values, spell = column.values, _exact_argument if column.kind == ARGUMENT else _exact
        if column.qualified in ("status", "tag", "bugs"):
            values = [None if cell == UNKNOWN else cell for cell in cells(table, column)]
        yield [key, *(spell(values[index]) for index in found.order)]


def _exact_groups(found: Answer) -> Iterator[list[str]]:
    first, keys = next(iter(found.pools.values())), _keys([*found.by, *found.pools])
    for key, column in zip(keys, found.by, strict=False):
        yield [key, *(_exact_argument(group.args[column.name]) for group in first)]
    for key, groups in zip(keys[len(found.by) :], found.pools.values(), strict=True):
        for part in ("mean", "stdev", "count"):
            yield [f"{key}_{part}", *(_exact(vars(group)[part]) for group in groups)]
    yield ["n", *(str(group.runs) for group in first)]


def _keys(columns: Sequence[Column]) -> list[str]:
    names = [plain_name(c.name) if c.kind == METRIC else c.name for c in columns]
    pairs = zip(names, columns, strict=True)
    return [_exact(name if names.count(name) == 1 else c.qualified) for name, c in pairs]


def _exact(value: object) -> str:
    """Return a cell of CSV, in which a spreadsheet takes no text for a formula or a number."""
    if value is None or isinstance(value, bool):
        return "" if value is None else spelled(value)
    if isinstance(value, int | float):
        return f"{value:.12g}" if isinstance(value, float) else str(value)
    return escape(text := printable(spelled(value)), mark=parse_number(text) is not None)


def _exact_argument(value: object) -> str:
    """A command line gives numbers as text."""
    return _exact(value if (number := as_number(value)) is None else number)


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
