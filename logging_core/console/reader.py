"""Reads console output line by line, with what the earlier lines have shown.

They may hold a heading that names the split, a table's header, or what a progress bar last drew.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from explog.logging_core import names
from explog.logging_core.console.lines import (
    BATCH_OF_MANY,
    PROGRESS,
    Metrics,
    certainty,
    outline,
    parse,
    parse_as_measured,
    split_of,
)
from explog.logging_core.console.wording import COUNTER, NUMBER, compiled, in_english
from explog.logging_core.names import LIKELY, SPLIT

# Room for a dict with a score for each of ImageNet's classes.
MAX_LINE_LENGTH = 65_536
# A longer line is read only if it begins or ends with metrics. Most are generated text or data.
_SHORT = 2000
_MAX_ON_SCREEN = 2000

_TERMINAL_CODE = r"\x1b\[[0-?]*[ -/]*[@-~]|\x08+"

# A header without a column that counts is about the next few lines only.
_SHORT_REACH = 3
_MAX_HEADERS = 8

# A line with no other words than these and a split, as `Results on the test set:`, is a heading.
_HEADING_WORD = (
    rf"{SPLIT}|{COUNTER}|results?|metrics?|scores?|performance|stats|summary|set|data(?:set)?|split"
    r"|phase|model|final|run(?:ning)?|start(?:ing)?|begin|on|the|of|for|at|after|info"
)
# So is a short line that announces scores, as `Testing the averaged network...` does.
_ANNOUNCEMENT = r"\b(?:results?|metrics|scores|performance|evaluating|validating|testing)\b|:\W*$"
_NO_ANNOUNCEMENT = (
    r"train|sav(?:e|ing)|load|writ|finish|done|complete|skip|data|samples|size|^\d+ \w+s "
)
_HEADING_WORDS = 8
# Such a line may go on the one above it.
_ONLY_NUMBERS = r"(?:[-+\d.e%\s,\[\]]|nan){1,300}"
# A heading holds across a line such as `Batch size = 64`.
_FIGURE = rf"(?!.*(?:train|epoch|(?<!global_)step|iter))[\w @#-]+[:=] *{NUMBER} *"
_BORDER = r"[|│┃║&]|, "
_PROGRESS_BAR = r"(?:: *| )\d{1,3}%(?:\|| *[━─]).*"
_LOG_PREFIX = r"^.*(?:INFO(?::[\w.]+:|\W* )|\d\d:\d\d:\d\d\S* (?:- )?(?=.* .* )|\.py:\d+[\]:] )"
_CELL = rf"{NUMBER}%?"
# Of rows with a label, only those about the whole are read, and not those about one class.
_WHOLE = r"all|overall|total|global|mean|average|avg|(?:m[ai]cro|weighted)_avg"
_SHORT_NAMES = {"p": "precision", "box_p": "precision", "r": "recall"}
_COCO = r"\((a[pr])\) @\[ iou=([\d.:]+) *\| area= *(\w+) \| maxdets= *(\d+) \] = +(\d\.\d+)"
_COCO_TASK = r"(?:IoU metric: |annotation type \*)(\w+)"
_BOX_ROW = r"\| +(\S+) +\| +(\S*) *\|"


def without_codes(line: str) -> str:
    return compiled(_TERMINAL_CODE).sub("", line) if "\x1b" in line or "\b" in line else line


class LineReader:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        """`patterns` are regular expressions whose named groups are metrics too."""
        self.tables = Tables()
        self.left_out = False
        """Whether a line with metrics was too long to be read."""
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._above = ""
        """The last line that was not indented."""
        self._unfinished = ""
        """The last line, if it may have named metrics without giving their numbers."""
        self._heading = ""
        """The split of the heading that holds."""
        self._below_heading: set[tuple[str, ...]] = set()
        self._without_heading: set[str] = set()
        """The kinds of line that have stood under that heading, and under none."""
        self._on_screen: dict[str, str] = {}
        self._given: dict[tuple[bytes, str], tuple[str, ...]] = {}
        """The most metrics that a line has given, by its split and all but its digits."""
        self._scores: set[str] = set()
        """Those of them that have a better way."""

    def read(self, line: str, redrawn: bool = False) -> Metrics:
        """Return a line's metrics. Of one that is `redrawn`, return only those that changed."""
        is_promising = len(line) <= _SHORT or bool(parse(line[:_SHORT]) or parse(line[-_SHORT:]))
        if len(line) > MAX_LINE_LENGTH:
            self.left_out |= is_promising
            return Metrics()
        if not (line := without_codes(line)).strip():
            return Metrics()
        metrics = self._read_by_rules(line) if is_promising else Metrics()
        for pattern in self._patterns:
            for match in pattern.finditer(line):
                for name, text in match.groupdict("").items():
                    with suppress(ValueError):
                        metrics[name] = float(re.sub(r",(?=\d{3}\b)|%$", "", text))
        if redrawn and metrics:
            metrics.is_bar = not metrics.is_row
            self._drop_unchanged(metrics)
        return metrics

    def _read_by_rules(self, line: str) -> Metrics:
        opening, self._unfinished = self._unfinished, ""
        if "%|" in line:  # Or each length of a bar would be a new shape of line.
            line = compiled(r"%\|[^|]*\|").sub("%||", line)
        if (values := self.tables.read(line)) is None:
            split = self._split_above(line)
            if metrics := self._under_heading(line, self._parse(line, split), split):
                if split and metrics.means and compiled(BATCH_OF_MANY).search(self._above.lower()):
                    metrics.update({n: m for n, m in metrics.means.items() if names.is_held_out(n)})
                return metrics
            if not (values := self.tables.read_rest(line)):
                if not (opening and compiled(_ONLY_NUMBERS).fullmatch(line)):
                    self._unfinished = line if "|" not in line and outline(line) else ""
                    return metrics
                line = f"{opening.rstrip()} {line.strip()}"
                return self._under_heading(line, parse(line), "")
        metrics = Metrics(values)
        metrics.is_row = True
        metrics.shape, metrics.names_split = " ".join(values), any(map(names.own_split, values))
        return metrics

    def _parse(self, line: str, split: str) -> Metrics:
        """A round number may be a setting, but not under a name that has had a measured one."""
        metrics = parse(line, split)
        key = line.encode("utf-8", "replace").translate(None, b"0123456789-"), split
        if len(metrics) < len(given := self._given.get(key, ())):
            padded = parse_as_measured(line, split)
            return padded if tuple(padded) == given else metrics
        if not metrics and self._scores and outline(line):
            padded = parse_as_measured(line, split)
            metrics = padded if padded and self._scores.issuperset(padded) else metrics
        if len(metrics) > len(given) and len(self._given) < _MAX_ON_SCREEN:
            self._given[key] = tuple(metrics)
            self._scores.update(filter(names.direction, metrics))
        return metrics

    def _split_above(self, line: str) -> str:
        """Return the split of the line under which this one is indented or listed."""
        if line[0] in " \t*-" and not compiled(PROGRESS).search(line.lower()):
            if line.endswith(":") and split_of(line.lower()):  # An item may head a list of its own.
                self._above = line
            elif "%|" in self._above and split_of(line.lower()):
                self._above = ""  # A bar's title does not outlast the line that follows it.
            return split_of(in_english(self._above).lower())
        self._above = line
        return ""

    def _under_heading(self, line: str, metrics: Metrics, split: str) -> Metrics:
        """Give a heading's split to the lines right below it, until one may be the training's."""
        if self._heading and not (split or metrics.names_split):
            named = self._parse(line, self._heading)
            kind = named.shape, *named
            is_known = kind in self._below_heading or named.shape in self._without_heading
            if named and not (is_known or compiled(PROGRESS).search(line.lower())):
                self._below_heading.add(kind)
                return named
        if metrics:
            self._heading = ""
            if not metrics.names_split and len(self._without_heading) < _MAX_ON_SCREEN:
                self._without_heading.add(metrics.shape)
        elif "%|" not in line:
            self._read_words(in_english(compiled(_LOG_PREFIX).sub("", line[:200])).lower())
        return metrics

    def _read_words(self, text: str) -> None:
        """Take a line without metrics, which may begin or end a heading's reach."""
        if not (words := compiled("[a-z]+").findall(text)):
            return
        may_announce = len(words) <= _HEADING_WORDS and compiled(_ANNOUNCEMENT).search(text)
        announces = may_announce and split_of(text) and not compiled(_NO_ANNOUNCEMENT).search(text)
        if announces or all(map(compiled(_HEADING_WORD).fullmatch, words)):
            self._take_heading(names.own_split(" ".join(words)))
        elif self._heading and not compiled(_FIGURE).fullmatch(text):
            self._heading = ""

    def _take_heading(self, split: str) -> None:
        # One function may print `Eval results` for the validation, and for the test.
        if (
            split.startswith("eval")
            and self._heading.startswith("test")
            and not self._below_heading
        ):
            split = self._above = self._heading
        self._heading = split if names.is_held_out(split) else ""
        self._below_heading.clear()

    def _drop_unchanged(self, metrics: Metrics) -> None:
        """Drop what a progress bar merely shows again, such as the last epoch's validation loss."""
        if len(self._on_screen) > _MAX_ON_SCREEN:
            self._on_screen.clear()
        unchanged = set()
        for name, value in metrics.items():
            # An evaluation's bar may have shown the same name in between.
            keys, text = (name, f"{metrics.shape}{name}"), repr(value)
            if text in map(self._on_screen.get, keys):
                unchanged.add(name)
            self._on_screen |= dict.fromkeys(keys, text)
        # If one held-out score is new, the others have been measured again too.
        held_out = set(filter(names.is_held_out, metrics)) if unchanged else set()
        for name in unchanged if held_out <= unchanged else unchanged - held_out:
            del metrics[name]


class Tables:
    """Finds metrics whose names and numbers stand apart: tables, boxes and COCO's summary."""

    def __init__(self) -> None:
        self.counts: dict[str, str] = {}
        """The cells that count epochs or steps, in the last row or box that was read."""
        self._headers: dict[int, tuple[list[str], float]] = {}
        """By number of cells: the names, and the last line that they can be about."""
        self._line = 0
        self._section = self._task = ""

    def read(self, line: str) -> dict[str, float] | None:
        """Return the metrics of a line, or None if it is no part of a table."""
        self._line += 1
        if "IoU" in line or "annotation type" in line:
            if task := compiled(_COCO_TASK).search(line):
                self._task = task[1].replace("bbox", "")
            elif coco := compiled(_COCO).search(line.lower()):
                return {names.joined(self._task, _coco_name(*coco.groups()[:4])): float(coco[5])}
        if line[0] == "|" and (box := compiled(_BOX_ROW).fullmatch(line.lower().rstrip())):
            return self._read_box(*box.groups())
        self._section = ""
        return None

    def read_rest(self, line: str) -> dict[str, float]:
        """Read a line in which no name stands beside its number: a header or a row, perhaps."""
        may_be_header = bool(outline(line))
        if not (may_be_header or any(reach >= self._line for _, reach in self._headers.values())):
            return {}
        if ":" in line or "%" in line:
            line = compiled(_LOG_PREFIX).sub("", compiled(_PROGRESS_BAR).sub("", line))
        text = line.lower().strip()
        bordered = compiled(_BORDER).search(text)
        cells = compiled(_BORDER).split(text.strip("|│┃║&\\")) if bordered else text.split()
        if any(compiled(_CELL).fullmatch(cell.strip()) for cell in cells):
            return self._read_row([cell.strip() for cell in cells])
        if may_be_header and cells:
            spaced = cells if bordered else compiled(r"\t\s*|\s\s+").split(text)
            if len(spaced) > 1 or compiled(COUNTER).fullmatch(cells[0]):
                self._add_header(cells)
                self._add_header(spaced)
        return {}

    def _read_box(self, key: str, cell: str) -> dict[str, float] | None:
        """Read a line of Stable-Baselines3's box, whose names stand under sections."""
        if key.endswith("/") and not cell:
            self._section = key
        elif not self._section:
            return None
        elif compiled(NUMBER).fullmatch(cell) and certainty(key, key):
            return {self._section + key: float(cell.replace(",", ""))}
        return {}

    def _add_header(self, cells: list[str]) -> None:
        header = [_SHORT_NAMES.get(name, name) for name in map(names.joined, cells)]
        has_pair = any(":" in name.replace("5:", "") or "=" in name for name in header)
        if len(header) > 1 and not has_pair and any(map(certainty, header, header)):
            counts = any(map(compiled(COUNTER).fullmatch, header))
            self._headers.pop(len(header), None)
            self._headers[len(header)] = header, math.inf if counts else self._line + _SHORT_REACH
            if len(self._headers) > _MAX_HEADERS:
                del self._headers[next(iter(self._headers))]

    def _read_row(self, cells: list[str]) -> dict[str, float]:
        if cells[1:2] == ["avg"]:  # scikit-learn's "macro avg".
            cells[:2] = [f"{cells[0]}_avg"]
        has_label = not compiled(rf"{_CELL}|\d+/\d+").fullmatch(cells[0])
        header, reach = self._headers.get(len(cells), ([], 0))
        if reach < self._line:  # The first column may have no name.
            header, reach = self._headers.get(len(cells) - 1, ([], 0))
            header, has_label = ["", *header], True
        if reach < self._line:
            return {}
        own = header[not header[0] :]
        self._headers[len(own)] = own, max(reach, self._line + _SHORT_REACH)
        has_parts = header[0] in ("class", "category", "label", "id", "fold") or "support" in header
        whole = _WHOLE if has_parts else f"{_WHOLE}|{SPLIT}"  # A class may be called `train`.
        if (has_label or has_parts) and not compiled(whole).fullmatch(cells[0]):
            return {}
        label = cells[0] if compiled(rf"\w+_avg|{SPLIT}").fullmatch(cells[0]) else ""
        row = dict(zip(header, cells, strict=True))
        counts = {name: cell for name, cell in row.items() if compiled(COUNTER).fullmatch(name)}
        levels = {name: certainty(name, name) for name in row}
        values = {
            names.joined(label, name): float(cell.rstrip("%").replace(",", ""))
            for name, cell in row.items()
            if levels[name] and compiled(_CELL).fullmatch(cell)
        }
        is_counted = all(compiled(r"[\d,]+(/\d+)?").fullmatch(cell) for cell in counts.values())
        has_fraction = any(not value.is_integer() for value in values.values())
        if not (is_counted and has_fraction and (counts or max(levels.values()) >= LIKELY)):
            return {}
        self.counts = counts
        return values


def _coco_name(kind: str, overlap: str, area: str, detections: str) -> str:
    """Return COCO's usual names: `ap`, `ap50`, `ap_small`, `ar@100`."""
    threshold = "" if ":" in overlap else overlap.removeprefix("0.")
    ending = f"_{area}" if area != "all" else f"@{detections}" if kind == "ar" else ""
    return f"{kind}{threshold}{ending}"
