"""Puts lines on any terminal or pipe, with whatever came from a log as plain text."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Span, Text

from explog.logging_core.log.format import printable

WIDTH = 80
LABEL_WIDTH = 12
_NARROWEST = 60
MEASURE = Console(width=WIDTH)
"""What rich needs in order to wrap text. Nothing is printed to it."""
_STATUS_COLORS = {"finished": "green", "running": "cyan", "failed": "red", "killed": "red"}
# One character each, so that columns stay aligned.
_ASCII = str.maketrans("▁▂▃▄▅▆▇█▏▎▍▌▋▊▉·µ…●", "_.,-~=*#||||###|u~*")


def console_for(stream: TextIO) -> Console:
    """Return a console that reads no markup. It honours `NO_COLOR`, and is plain in a pipe."""
    styles: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
    console = Console(file=stream, color_system=styles, markup=False, emoji=False, highlight=False)
    console.width = max(min(console.width, WIDTH), _NARROWEST) if console.is_terminal else WIDTH
    return console


def show(console: Console, lines: Iterable[Text]) -> None:
    """Print lines in the characters that the console can encode."""
    text = Text("\n").join(lines)
    if not console.encoding.startswith("utf"):
        spelled = text.plain.translate(_ASCII)
        text.plain = spelled.encode(console.encoding, "replace").decode(console.encoding)
    if console.color_system is None:  # Rendering is most of the time that a long table takes.
        print(text.plain, file=console.file, flush=True)
        return
    # Left to itself, rich would end the process at a closed pipe, and so lose a script's status.
    with console.capture() as rendered:
        console.print(text, soft_wrap=True)
    print(rendered.get(), end="", file=console.file, flush=True)


def status_color(status: str) -> str:
    return _STATUS_COLORS.get(status, "yellow")


def shorten(text: str, width: int) -> str:
    """Cut the middle out of a long name, since names often differ only at an end."""
    kept = min(len(text), width)
    short = text
    while cell_len(short) > width and kept > 1:
        kept -= 1
        short = f"{text[: kept // 2]}…{text[kept // 2 - kept :]}"
    return short


def paragraph(text: str, width: int, lead: Text | None = None, style: str = "") -> list[Text]:
    """Wrap text from a log, hanging from `lead`."""
    lead = lead or Text()
    lines = Text(printable(text), style).wrap(MEASURE, width - lead.cell_len)
    for line in lines:
        line.rstrip()
    indent = Text(" " * lead.cell_len)
    return [Text.assemble(indent if index else lead, line) for index, line in enumerate(lines)]


def labelled(label: str, text: str, width: int, indent: int = LABEL_WIDTH) -> list[Text]:
    return paragraph(text, width, Text(label.ljust(indent), "dim"))


def fill(items: Iterable[str], width: int, gap: str = " ") -> list[str]:
    """Put as many items on each line as fit. An item is never split."""
    lines: list[str] = []
    for item in items:
        if lines and cell_len(lines[-1] + gap + item) <= width:
            lines[-1] += gap + item
        else:
            lines.append(item)
    return lines


def sections(*parts: Iterable[Text]) -> list[Text]:
    """Join the parts that have any lines, with an empty line between them."""
    return [line for part in map(list, parts) if part for line in (Text(), *part)][1:]


def grid(
    heads: Sequence[str | Text],
    rows: Sequence[Sequence[str | Text]],
    width: int,
    left: Iterable[int] = (),
) -> list[Text]:
    """Lay out a table. The first column holds names, and gives way if the table is too wide.

    Cells stand to the right, except the names and the columns in `left`. For 1,000 runs this takes
    10 ms of the 0.2 s of `explog ls`. rich's `Table` takes 0.7 s, and a `Text` for each cell 45 ms.
    """
    table = [[printable(c) if isinstance(c, str) else c for c in row] for row in (heads, *rows)]
    widths = [max(cell_len(str(cell)) for cell in column) for column in zip(*table, strict=True)]
    widths[0] = min(widths[0], max(width - sum(widths[1:]) - 2 * len(widths[1:]), 6))
    to_left, lines = {0, *left}, []
    for row in table:
        line, spans = "", []
        for index, cell in enumerate(row):
            text = str(cell) if index else shorten(str(cell).rstrip(), widths[0])
            padding = " " * (widths[index] - cell_len(text))
            line += "" if index in to_left else padding
            if isinstance(cell, Text):
                own = [Span(0, len(text), cell.style), *cell.spans]
                spans += [span.move(len(line)) for span in own if span.style]
            line += f"{text}{padding if index in to_left else ''}  "
        lines.append(Text(line.rstrip(), spans=spans))
    lines[0].stylize("dim")
    return lines
