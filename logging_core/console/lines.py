"""Finds the metrics in one line of a script's output. A false metric is worse than a missed one.

A metric is a name that holds a known quantity or is about held-out data, followed by a number that
stands alone. A script prints the same few statements over and over, so the rules make a template
for each shape of line, and further lines of that shape only fill in their numbers.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, cast

from explog.logging_core import names
from explog.logging_core.console.wording import (
    COUNTER,
    NUMBER,
    NUMBER_FIRST,
    WARNING,
    Rule,
    compiled,
    in_english,
    lowered,
    reworded,
    rules_for,
)
from explog.logging_core.names import LIKELY, SPLIT, SURE

if TYPE_CHECKING:
    from explog.logging_core.console.clues import Clue

# Words before a name that belong to the sentence and not to the name.
_FILLER = (
    r"an?|the|and|with|at|of|on|in|for|to|is|was|has|got|now|new|current|results?|metrics|stats"
    r"|done|complete|completed|finished|ended|end|debug|warning|root|main|rank|this|over|after"
    rf"|{COUNTER}|samples|it|s|ms|secs?|seconds|[kmg]i?b|db|\d+"
)
_NAME_WORDS = 3
# These make a result of a split alone, as in `Best Valid: 73.01`.
_FIGURE = "best|final|avg|average|mean"

_PAIR = rf"""(?x)
    (?<![\w/\\=@]) (?<![\w\ ]-) (?<!\w\.) (?! (?:{_FIGURE})\ (?:{SPLIT})[:=\ ]+\d )
    (?P<name> [a-z][\w@/.-]{{0,80}} (?: :0?\.95\b | \[\d\d?\](?=:) )? )
    # What may follow a name: "(val)", "on the test set", "after epoch 3" or "score".
    (?: \ ?[(\[] (?P<aside> [a-z%][\w@\ .%=,-]{{0,30}} ) [)\]]
      | \ (?P<phrase> (?:on|of|at|after|before|for|in|over|across|per|so)\ [\w\ /#-]{{1,50}}? )
        (?=\ *[:=]|\ is\b)
      | \ (?P<suffix> [dg] | {SPLIT} | score | avg | mean | value | m[ai]cro | weighted | rate
                    | ema | total | top-?\d ) (?=\ *[:=]|\ is\b|\ +\d+\.\d)
    )?
    (?: ['"]? \s* (?P<sign> [=-]+> | (?: is\ ? )? (?<!@\d\.\d(?=:0\.95)) [:=|│]+
                          | (?<=\ ) (?: is\ (?:now\ )? | was\ | -\ ) ) \s*
      | \s+ (?:of\ )? | (?=\[) | ,\ (?=-?\d+\.\d{{3,}}$) )
    (?: ['"] | (?:tensor|tf\.tensor|array|np\.float\d+) \( (?: \[{{1,3}} (?=[^,\ ]+\]) )?
      | \[{{1,3}}\ * (?=[^,\ ]+\ *\]) )?
    (?P<number> {NUMBER} ) (?: \ ?/\ ? (?P<total> \d+) )? (?: db\b )?
    (?! [\w…/] | [.:-]\w | ,\d                      # Part of a path, a version or a time,
      | \ ?[*^]\ ?[\w(] | \ \+\ [\w(]               # of a formula,
      | \ (?: / | -+> | out\ of ) \ [\d(]           # one number of two,
      | ,?\ +-?\d+\.\d+ (?: $ | , | \ +-?\d )       # or of a list,
      | \ (?: m?s | secs? | seconds | min(?:ute)?s | hours | [kmg]i?b ) (?! [\w/] | [:=\ ]*\d ) )
    (?P<percent> \ ?% )?
    (?: \ *\(\ * (?: (?:avg|mean) :?\ * )? (?P<mean> {NUMBER} ) %?\ *\) )?
    """
_NOT_A_REPORT = r"""(?x)
      ^\ {4} (?: \ * [\w.]+(?:,\ [\w.]+)* \ [-+*/]?=\ (?!\d+\.\d{3}) | [\w.]+\(\D   # Source code.
               | \ * (?:return|yield|if|elif|while|assert|raise|def)\b )
    | ^\s*\# \ *\w+\ =                                              # A printed file of settings.
    | ^\ + '? (?!val|test|eval) [\w.]+ '? :\ \d+\.\d ,? $
    | \ \ (?!(?i:val|test|eval|dev|train|info|overall)) [\w.-]+ :\ precision:     # One class's.
    | \w\( \w+= | Namespace\(                                       # The repr of an object.
    | ^\W*\d+\ +[|│]\ [\w.]+\ +[|│]\ [A-Z]\w+\ +[|│]\ +\d+(?:\.\d)?\b(?!\.)  # A table of layers.
    | [a-z](?:Warning|Error|Exception):
    """
# A column of such a name is a metric, but in a printed line it is more often a setting or an aside.
_SETTING_BEFORE = (
    rf"^(?!{SPLIT})(\w*_)?(target|goal)_"  # But `val_target_acc` is about a target domain.
    r"|(^|_)(w|n|expected(?!_cal)|desired|required|use|using|grad(ient)?(?=_acc)|packet"
    r"|computing|calculating|self|args|cfg|config|nms|(time|total|memory)(?=_cost)"
    r"|(mixed|half)(?=_prec)|cache|(std|standard)(?=_err))_"
)
_SETTING_AFTER = (
    r"_(w|ratio|target|goal|dim|idx|index|id|s|code|temp(erature)?|gain|bonus|prob)\d*$"
)
# Of held-out data, these give the amount or the speed. Any other measured number is a result.
_NO_RESULT = (
    rf"(^|_)({COUNTER}|splits?|frac(tion)?|ratio|portion|percent(age)?|pct|sizes?|len(gth)?|num"
    r"|count|samples|examples|images|data(set)?|set|(run)?time|took|takes|taken|elapsed?|duration"
    r"|take|eta|cost|latency|speed|throughput|fps|per|s|ms|secs?|seconds|mem(ory)?|[kmg]i?b|version"
    r"|interval|every|freq|thr(es|esh|eshold)?|seed|eps(ilon)?|std|min|max|lr|wd|weights?|scale"
    r"|t|nan|inf(erence)?|from|by"
    rf"|{_FILLER})\d*(_|$)"
)
# One of these may be part of a progress line. Two make it a dump of settings.
_HYPERPARAMETER = (
    r"(?:seed|batch_size|epochs|workers|weight_decay|momentum|dropout|optimizer|_dir|_path)"
    r"['\"]? ?[:=]"
)
# `Test: 0.900`, and the header of YOLOv5, are about metrics without naming one.
_NAMELESS = rf"(?:{SPLIT})[:= ] ?0+\.0|gpu_mem"
# Generated text may speak of "a loss of 3.5 million". A report has few such words, or says more.
_PROSE_WORD = r"\b(?:the|an?|of|and|that|to|in|was|were|with|by|for|his|her|its|their)\b"
_NOT_PROSE = rf"[:=] *[-\d]|\b(?:{SPLIT}|{COUNTER}|model|network|average|final|best)\b"
_FILE_TALK = r"sav(?:e|ing)|load|restor|resum|writ|checkpoint"
# What stands before a line's first metric may say that it is not the present value of the whole.
_LOOKS_BACK = (
    r"\b(?:no improvement|not improve|previous|old(?! node| class| task)|removing|deleting)\b"
)
_ABOUT_THE_BEST = r"\bbest\b"
_ABOUT_A_PART = r"\b((?:class|category)[ _:#\[]{1,2}(?:\d+\b|(?<= )[\w-]+(?=\W+$))|horizon \d\w*)"
_ABOUT_A_DATA_SET = rf"\[(?!(?:{SPLIT}|{COUNTER}|rank\d*|debug)\])([a-z][\w-]*)\]\W*$"
_WORDS_BEFORE = r"(?<![\w./%'-])(?:(?:[a-z][\w-]*\.?|[\u4e00-\u9fff]+) )+$"
_SPLIT_WORD = (
    rf"(?:(?<![\w/.=-])|(?<=\d_))((?:{SPLIT})(?: \(ema\))?)"
    r"(?:_(?:evaluation|results?|metrics)(?=:))?"
    r"(?![\w/=]|-(?!set\b|data\b| ?[^\0-\x7f])|\.\w| time|:? *\d+(?:\.| ?m?s))"
)
PROGRESS = rf"(?<![a-z])(?:{COUNTER}|ep|it)\W{{0,4}}\d|\d ?/ *\d"
BATCH_OF_MANY = r"^(?:epoch\W*\d+ ?/ *\d+|(?!epoch\W*\d+ ?/).)*?(?<!\d)\d+ ?/ *\d"
# Settings are round numbers. Measurements are printed with three digits or more.
_MEASURED = r"-?(?=[\d.]*[1-9][\d.]{2})(?![1-9]\.\d$)\d*\.\d+(?:e[-+]\d+)?|0\.0[1-9]\d|0\.0000"
_FEW_DECIMALS = r"(?<![\w@.])\d+\.\d{1,3}(?![\w.])"
DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")
# Numbers of changing width give one statement many shapes. Longer lines are seldom printed often.
MAX_SHAPES, MAX_SHAPE_LENGTH = 2048, 2000
# Lines of one shape may differ in their names, as in `top1` and `top5`.
_MAX_TEMPLATES = 4
# The number in `F1 0.62 (0.03)` is a spread up to this share, unless the line counts batches.
_MOST_SPREAD = 0.3
_PRINTED_DECIMALS = range(2, 9)


class Metrics(dict[str, float]):
    """The metrics of one line, by their names in lower case."""

    shape = ""
    """The line's words, which are the same each time that one statement prints it."""
    names_split = False
    """Whether the line says which data it is about."""
    is_row = False
    """Whether it is a table's, whose names stand in a header."""
    is_bar = False
    """Whether it is a progress bar, which shows values of several moments side by side."""
    means: Mapping[str, float] = {}
    """The running mean of each name that is printed as in `Loss 4.7 (6.4)`."""
    clues: Mapping[str, "Clue"] = {}
    """What the source of the statement says of each, if it was printed just now."""


class _Template:
    """Where the metrics stand in all lines that differ from one another only in their numbers.

    The rules that make it may look at the digits in `fixed`, and at no others.
    """

    def __init__(self) -> None:
        self.rules: Sequence[Rule] = ()
        """They turn the line into the text to which all places refer."""
        self.numbers: dict[str, slice] = {}
        self.totals: dict[str, slice] = {}
        """The 50 of `accuracy: 45/50`."""
        self.means: dict[str, slice] = {}
        self.counts_batches = False
        self.fixed: list[tuple[int, str]] = []
        """The place and text of each name that has digits."""
        self.certainty = names.NONE
        """How sure the line is to be a report."""
        self.proofs: list[slice] = []
        """Numbers that make a likely report a sure one, if they look measured."""
        self.shape, self.names_split = "", False

    def fill(self, line: str) -> Metrics | None:
        """Return the metrics of a line of this shape, or None if it has other names."""
        metrics, text = Metrics(), lowered(line)
        if self.rules:
            text = reworded(text, self.rules)
        for start, name in self.fixed:
            if not text.startswith(name, start):
                return None
        if self.certainty != SURE and not (self.proofs and self._is_proven(text)):
            return metrics
        for name, place in self.numbers.items():
            metrics[name] = float(text[place].replace(",", ""))
        for name, place in self.totals.items():
            if metrics[name] <= (total := float(text[place])) and total:
                metrics[name] /= total
            else:
                del metrics[name]
        if self.means:
            means = {name: float(text[at].replace(",", "")) for name, at in self.means.items()}
            least = 0 if self.counts_batches else _MOST_SPREAD
            metrics.means = {n: m for n, m in means.items() if abs(m) >= least * abs(metrics[n])}
        metrics.shape, metrics.names_split = self.shape, self.names_split
        return metrics

    def _is_proven(self, text: str) -> bool:
        return any(compiled(_MEASURED).fullmatch(text[place]) for place in self.proofs)


_templates: dict[tuple[bytes, str], tuple[_Template, ...]] = {}


def parse(line: str, split: str = "") -> Metrics:
    """Read a line that is free of terminal codes. `split` holds until the line names its own."""
    marked = line.encode("utf-8", "replace")
    if ".95" in line:  # `mAP@0.5:0.95` is a name, and `mAP@0.5:0.75` a name and its number.
        marked = marked.replace(b":0.95", b"\xff").replace(b":.95", b"\xfe")
    key = marked.translate(DIGITS_AS_ZERO), split
    for template in (known := _templates.get(key, ())):
        if (metrics := template.fill(line)) is not None:
            return metrics
    template = _template_of(line, split)
    if len(_templates) >= MAX_SHAPES:
        _templates.clear()
    if len(line) <= MAX_SHAPE_LENGTH:
        _templates[key] = (template, *known[: _MAX_TEMPLATES - 1])
    return cast(Metrics, template.fill(line))


def parse_as_measured(line: str, split: str = "") -> Metrics:
    """Read a line whose numbers are known to be results, however few digits they happen to have."""
    return parse(compiled(_FEW_DECIMALS).sub(r"\g<0>000", line), split)


def _template_of(line: str, split: str) -> _Template:
    own = reworded(line, [WARNING])
    if not (shape := outline(own) or (split and outline(f"{own} {split}"))):
        return _Template()
    text, rules = rules_for(line)
    template = _apply_rules(text, split)
    if template.certainty < LIKELY and (other := reworded(text, [NUMBER_FIRST])) != text:
        template, rules = _apply_rules(other, split), [*rules, NUMBER_FIRST]
    template.shape, template.rules = shape, rules
    return template


def outline(line: str) -> str:
    """Return a line's words if it may have metrics. They do not depend on its digits."""
    zeroed = line.encode("utf-8", "replace").translate(DIGITS_AS_ZERO)
    return _outline(zeroed) if len(line) <= MAX_SHAPE_LENGTH else _outline.__wrapped__(zeroed)


@lru_cache(maxsize=MAX_SHAPES)
def _outline(zeroed: bytes) -> str:
    line = zeroed.decode()
    words = compiled("[a-z]+|@(?=0)").findall(text := in_english(line).lower())
    is_hinted = any(map(names.is_hint, words)) or "correct" in words
    is_hinted = is_hinted or ("episode" in words and "r" in words)
    is_hinted = is_hinted or ("0.00" in text and any(map(names.is_held_out, words)))
    if not (is_hinted or ("epoch" in words and compiled(_NAMELESS).search(text))):
        return ""
    if compiled(_NOT_A_REPORT).search(line) or len(compiled(_HYPERPARAMETER).findall(text)) > 1:
        return ""
    if not compiled(_NOT_PROSE).search(text) and len(compiled(_PROSE_WORD).findall(text)) > 1:
        return ""
    return " ".join(word for word in words if len(word) > 2) + "."


def is_printed_as(reported: object, value: float) -> bool:
    """Tell whether a reported number is this value, perhaps rounded or as a percentage."""
    return isinstance(reported, float) and any(
        math.isclose(reported, exact, rel_tol=1e-6)
        or any(round(exact, decimals) == reported for decimals in _PRINTED_DECIMALS)
        or (abs(exact) >= 10 and round(exact, 1) == reported)
        for exact in (value, 100 * value)
    )


def split_of(text: str) -> str:
    """Return the last word of a line that says which data it is about, such as `test`."""
    return "".join(compiled(_SPLIT_WORD).findall(text)[-1:])


def _apply_rules(text: str, split: str) -> _Template:
    """Find each name with the place of its number, and how sure the line is to be a report."""
    template = _Template()
    numbers, splits = template.numbers, list(compiled(_SPLIT_WORD).finditer(text))
    start, previous = 0, ""
    subject: str | None = ""
    for pair in compiled(_PAIR).finditer(text):
        before, start = text[start : pair.start()][-60:], pair.end()
        while splits and splits[0].start() < pair.start():
            split = splits.pop(0)[1]
        name, level = _name(before, *pair.group("name", "aside", "phrase", "suffix"))
        if compiled(r"\d").search(name):
            place = pair.start() - len(_words_before(before))
            template.fixed.append((place, text[place : pair.start("number")]))
        if compiled(SPLIT).fullmatch(name):
            if before.rstrip(" ]:|").endswith("time"):  # As in `[time] train: 0.815`.
                continue
            if sibling := _in_other_split(previous, name):
                name, level = sibling, SURE
        if not level and (_is_narrowed(pair, name) or _is_marked_result(pair, name, split)):
            level = LIKELY
        if not (level and _is_value(pair, name) and (level := _weigh(pair, name, level))):
            continue
        if name == "cost" and (template.certainty == SURE or template.proofs):
            continue  # Beside a metric, it is the time taken.
        may_prove = level == LIKELY and _may_be_measured(pair, name)
        name = names.in_split(name, split)
        subject = subject if numbers else _subject(text[: pair.start()], name, template)
        if subject is None:
            break
        if may_prove:
            template.proofs.append(slice(*pair.span("number")))
        name = names.joined(subject, name) if subject and subject not in name else name
        if name in numbers:  # The second `acc` of `loss acc val_loss acc`.
            name = names.in_split(name, names.own_split(previous))
        if name not in numbers:
            numbers[name] = slice(*pair.span("number"))
            if pair["total"]:
                template.totals[name] = slice(*pair.span("total"))
            elif pair["mean"]:
                template.means[name] = slice(*pair.span("mean"))
        template.certainty, previous = max(template.certainty, level), name
    if not any(map(names.is_held_out, numbers)):  # Alone, `Training: 20.00%` is its progress.
        numbers.pop("training", None)
    template.names_split = bool(split) or any(map(names.own_split, numbers))
    if template.certainty == LIKELY and compiled(PROGRESS).search(text):
        template.certainty = SURE
    # One batch of an evaluation means little, so its meter counts by the mean so far.
    means = template.means
    template.counts_batches = bool(means and compiled(BATCH_OF_MANY).search(text))
    if means and "averaged" in text:
        numbers.update(means)
    elif template.names_split and template.counts_batches:
        numbers.update({name: mean for name, mean in means.items() if names.is_held_out(name)})
    return template


def _in_other_split(previous: str, split: str) -> str:
    """Name the `test` of `acc train: 0.9 test: 0.8`. After `train loss`, it may be any score."""
    own = names.own_split(previous)
    if not own or not names.direction(previous):
        return ""
    if names.is_loss(previous) and previous.startswith(own):
        return ""
    return names.joined(*(split if word == own else word for word in previous.split("_")))


def _subject(opening: str, name: str, template: _Template) -> str | None:
    """Return the prefix for a line about the best model or a part of the data. None drops it."""
    if compiled(_LOOKS_BACK).search(opening):
        return None
    if "best" not in name and "test" not in name and compiled(_ABOUT_THE_BEST).search(opening):
        return "best"
    part = compiled(_ABOUT_A_PART).search(opening)
    if not part and names.is_held_out(name):
        part = compiled(_ABOUT_A_DATA_SET).search(opening)
    if not part:
        return ""
    template.fixed.append((part.start(1), part[1]))
    return names.joined(*re.findall(r"[\w-]+", part[1]))


@lru_cache(maxsize=1024)
def _name(
    before: str, last: str, aside: str | None, phrase: str | None, suffix: str | None
) -> tuple[str, int]:
    """Return the name that ends in the word `last`, and how sure it is to be a metric."""
    if last.count("/") > 2 or last.endswith("-") or before.endswith("--"):
        return "", names.NONE
    if compiled(SPLIT).fullmatch(last) and not (aside or phrase or suffix):
        qualifiers = _qualifiers(before)
        if not names.parse(" ".join(qualifiers)).quantity:
            return names.joined(*qualifiers, last), LIKELY
    split, subject = _read_phrase(phrase or "")
    qualifiers = _qualifiers(before)
    if names.own_split(last) and any("_" in word and names.own_split(word) for word in qualifiers):
        qualifiers = []  # That is another name, as in `val_accnan test_acc 0.5`.
    name = names.joined(*qualifiers, last, suffix, aside, subject)
    if names.own_split(name) != split and (names.is_held_out(split) or not names.own_split(name)):
        name = names.joined(split, name)
    return name, certainty(last, name)


@lru_cache(maxsize=4096)
def certainty(last: str, name: str) -> int:
    """Say how sure `name` is to be a metric, given the `last` of its words as they were printed."""
    whole = names.parse(name)
    if whole.is_setting or _may_be_setting(name):
        return names.NONE
    if (level := names.parse(last).certainty) >= LIKELY:
        return LIKELY if compiled(r"[a-z]\.[a-z]").search(last) else level
    if whole.certainty >= LIKELY and whole.ends_with_quantity and whole.direction:
        return LIKELY  # As in `mean reciprocal rank`.
    is_companion = whole.certainty == names.COMPANION and whole.ends_with_quantity
    return names.COMPANION if is_companion or name.startswith("l_") else names.NONE


def _may_be_setting(name: str) -> bool:
    words = compiled("[/@.]").sub("_", name)
    is_after = compiled(_SETTING_AFTER).search(words) and not names.parse(name).ends_with_quantity
    return bool(is_after or compiled(_SETTING_BEFORE).search(words))


def _qualifiers(before: str) -> list[str]:
    """Return the words at the end of `before` that belong to the name that follows."""
    words: list[str] = []
    for word in reversed(_words_before(before).split()):
        if compiled(_FILLER).fullmatch(word.rstrip(".")) or len(words) == _NAME_WORDS:
            break
        if word != "set":
            words.insert(0, word)
    return words


def _words_before(before: str) -> str:
    found = compiled(_WORDS_BEFORE).search(before)
    return found[0] if found else ""


def _read_phrase(phrase: str) -> tuple[str, str]:
    """Return the split of "on the test set", or else the subject of "of class 3"."""
    if split := compiled(rf"\b(?:{SPLIT})(?![a-z])").search(phrase):
        return split[0], ""
    return "", "" if compiled(f"{COUNTER}|so far").search(phrase) else phrase.partition(" ")[2]


def _is_narrowed(pair: re.Match[str], name: str) -> bool:
    """Tell whether a last word says which score it is, as in `spearman rho: 0.812`."""
    score, _, last = name.rpartition("_")
    found, is_verb = names.parse(score), last.endswith(("ed", "ing", "es"))
    if last != pair["name"] or is_verb or compiled(_NO_RESULT).search(last):
        return False
    is_score = found.certainty >= LIKELY and found.ends_with_quantity and names.direction(name)
    return bool(is_score and pair["sign"] and "." in pair["number"] and not _may_be_setting(name))


def _is_marked_result(pair: re.Match[str], name: str, split: str) -> bool:
    """Tell whether a name that alone is no metric has a measured number about held-out data."""
    found, decimals = names.parse(name), pair["number"].partition(".")[2]
    words = [word for word in found.words if not names.own_split(word) and word != "best"]
    is_figure = not words or found.quantity or compiled(_NO_RESULT).search("_".join(words))
    if is_figure and not (found.direction and found.ends_with_quantity):
        return False
    if _may_be_setting(name) or compiled(r"[a-z]\.[a-z]").search(name):
        return False
    is_measured = len(decimals) >= (1 if found.direction else 2 if pair["percent"] else 3)
    if found.split:
        return names.is_held_out(name) and is_measured
    return names.is_held_out(split) and bool(pair["sign"]) and is_measured


def _is_value(pair: re.Match[str], name: str) -> bool:
    """Tell whether the number that follows a name is its value."""
    number, sign, total = pair.group("number", "sign", "total")
    if total:
        return "acc" in name and number.isdigit()
    if number.isdigit() and pair.string.startswith("%|", pair.end("number")):
        return False  # A progress bar, under a title such as "Accuracy".
    return not (sign == "=" and "/" in name and compiled(_FILE_TALK).search(pair.string))


def _weigh(pair: re.Match[str], name: str, level: int) -> int:
    """Say how sure a name is to be a metric, given the form of the number that stands with it."""
    number, sign, percent, total = pair.group("number", "sign", "percent", "total")
    is_whole = number.lstrip("-").isdigit() and not (percent or total)
    if not is_whole and level != LIKELY:
        return level
    if _is_bare_split(pair):  # As in `Loss: 0.25, Test: 0.900`.
        decimals = r"\d\d?\.\d{2,}" if sign else r"\d\d?\.\d{3,}"
        return LIKELY if compiled(decimals).fullmatch(number) else names.NONE
    if is_whole:  # It is more often a count, above all within a sentence.
        stands_alone = sign or compiled(r"\s*(?:$|[|,;])").match(pair.string, pair.end())
        is_earned = names.is_reward(name) or compiled("re(w|turn)|score").search(name)
        is_count = level == LIKELY and not is_earned
        if not is_count and (sign in ("|", "│") or (sign and names.is_held_out(name))):
            return level if level == names.COMPANION else SURE
        return min(level, LIKELY) if stands_alone and not is_count else names.NONE
    return SURE if percent or "@" in name or names.own_split(name) else LIKELY


def _may_be_measured(pair: re.Match[str], name: str) -> bool:
    """Tell whether a number with many digits would show that a likely name is a metric."""
    if _is_bare_split(pair):  # It may be that part's share of the data.
        has_digits = len(pair["number"].partition(".")[2]) > 3
        return names.is_held_out(name) and (has_digits or bool(re.match(_FIGURE, name)))
    return "." in pair["number"] and name not in ("error", "cost", "score")


def _is_bare_split(pair: re.Match[str]) -> bool:
    return bool(compiled(SPLIT).fullmatch(pair["name"])) and pair["suffix"] != "score"
